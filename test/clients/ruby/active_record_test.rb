# frozen_string_literal: true

require 'active_record'
require 'json'
require 'minitest/autorun'
require 'securerandom'

ActiveRecord::Base.establish_connection(adapter: 'postgresql', prepared_statements: false)

# Calls morphreg past the query cache, and casts the columns to Ruby values.
module Morphreg
  def self.call(function, **arguments)
    list = arguments.keys.map.with_index(1) { |name, n| "#{name} => $#{n}" }.join(', ')
    result = ActiveRecord::Base.connection.exec_query(
      "SELECT * FROM morphreg.#{function}(#{list})", 'morphreg', arguments.values
    )
    types = result.column_types
    result.map do |row|
      row.to_h { |name, value| [name.to_sym, types.key?(name) ? types[name].deserialize(value) : value] }
    end
  end
end

# Gives each test a name that no other uses.
class MorphregTest < Minitest::Test
  def setup
    @name = SecureRandom.uuid
  end

  private

  def row(...) = Morphreg.call(...).first

  def value(...) = row(...).values.first

  def db = ActiveRecord::Base.connection
end

# Each primitive, with bound parameters.
class PrimitivesTest < MorphregTest
  def test_an_answer_replays
    db.transaction do
      ticket = row(:idem_begin, key: @name, retry: true, ttl: 1.day.iso8601)[:ticket]
      assert value(:idem_complete, ticket:, reply: { order: 42 }.to_json)
    end
    assert_equal ['replay', { 'order' => 42 }], row(:idem_begin, key: @name).values_at(:outcome, :reply)
  end

  def test_chain_records_link_and_verify
    chain = { chain: 'memory', agent_id: @name, thread_id: nil }
    first, second = %w[één twee].map { |content| row(:chain_append, content:, **chain) }
    assert_equal [2, first[:hash]], second.values_at(:seq, :prev_hash)
    assert_kind_of Time, second[:created_at]
    assert value(:chain_verify, checkpoint_seq: 2, checkpoint_hash: second[:hash], **chain)
  end

  def test_two_holders_share_an_instance
    first, second = Array.new(2) { row(:instance_acquire, type: 'doc', key: @name, lease: '1 minute') }
    assert_equal [first[:id], false], second.values_at(:id, :created)
    assert value(:instance_settle, ticket: first[:ticket], succeeded: true)
    fates = [first, second].map { |holder| value(:instance_release, ticket: holder[:ticket]) }
    assert_equal %w[retained destroyed], fates
  end

  def test_json_false_and_null_are_cast_too
    [false, nil].each do |state|
      assert_equal [state], row(:instance_create, type: 'doc', state: state.to_json, xact: true).values_at(:state)
    end
  end

  def test_a_touch_resolves
    assert value(:ring_admit, namespace: 'crm', actor: @name, id: 7, name: 'Acme Corp')
    assert_equal [{ id: '7', name: 'Acme Corp', confidence: 0.7, status: 'resolved' }],
                 Morphreg.call(:ring_resolve, namespace: 'crm', actor: @name, reference: 'acme')
  end

  def test_a_slot_is_renewed_and_closed
    assert value(:pool_define, identity: @name, pool: 1)
    ticket = row(:pool_open, identity: @name, lease: '1 minute')[:ticket]
    assert_equal @name, row(:pool_open, identity: @name, lease: '1 minute')[:hold]['identity']
    assert value(:renew, ticket:, lease: 2.minutes.iso8601)
    assert_equal [true, false], Array.new(2) { value(:pool_close, ticket:) }
  end
end

# The traps that docs/orms.md names.
class TrapsTest < MorphregTest
  def test_the_query_cache_says_new_twice
    db.cache do
      assert_equal %w[new new], Array.new(2) { db.select_value(sql('SELECT outcome FROM morphreg.idem_begin(?)')) }
      assert_equal %w[new busy], Array.new(2) { value(:idem_begin, key: "#{@name}-2") }
    end
  end

  def test_a_call_does_not_clear_the_query_cache
    count = sql("SELECT count(*) FROM morphreg.chain_head('event', ?)")
    db.cache do
      db.select_value(count)
      row(:chain_append, chain: 'event', agent_id: @name, content: 'x')
      assert_equal [0, 1], [db.select_value(count), db.uncached { db.select_value(count) }]
    end
  end

  def test_jsonb_is_text_until_it_is_cast
    result = db.exec_query(sql(%q(SELECT state FROM morphreg.instance_create(?, '{"a": 1}', xact => true))))
    assert_equal [['{"a": 1}']], result.rows
    assert_equal [{ 'a' => 1 }], result.cast_values
  end

  def test_the_sqlstate_is_on_the_cause
    ticket = row(:instance_create, type: 'doc', xact: true)[:ticket]
    error = assert_raises(ActiveRecord::StatementInvalid) { row(:guard, ticket:) }
    assert_equal 'MR001', error.cause.result.error_field(PG::PG_DIAG_SQLSTATE)
  end

  private

  def sql(text) = ActiveRecord::Base.sanitize_sql([text, @name])
end
