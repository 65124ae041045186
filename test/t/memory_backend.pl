# What calls cost the server besides the budgets: no private memory, WAL or transaction id.
use strict;
use warnings;

use Morphreg::Test qw(start_node wait_until);
use Test::More;

my $node = start_node('main', autovacuum => 'off', plan_cache_mode => 'force_generic_plan');

# Under the sanitizers each allocation is 8 kB, and freed memory is set aside.
my $SCALE = $ENV{SERVER_PRELOAD} ? 0.01 : 1;

$node->run(<<'SQL');
SELECT pool_define('pool', 4);

CREATE FUNCTION private_bytes() RETURNS bigint LANGUAGE sql
RETURN (SELECT sum(total_bytes) FROM pg_backend_memory_contexts);

-- Ten calls a row, none of them durable.
CREATE FUNCTION mixed_calls(rows int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM instance_settle(i.ticket, true), renew(i.ticket, '1h'), instance_release(i.ticket),
            pool_close(p.ticket), ring_admit('', key, key, 'Name'),
            idem_complete(k.ticket, '1'), (SELECT count(*) FROM ring_resolve('', key, 'name'))
    FROM generate_series(1, rows) AS n, md5(random()::text || n) AS key,
         instance_acquire('type', key, '{}') AS i, pool_open('pool', key) AS p,
         idem_begin(key, key, ttl => '1ms', durable => false) AS k;
END $$;

CREATE PROCEDURE repeat_committed(statement text, times int) LANGUAGE plpgsql AS $$
BEGIN
    FOR i IN 1..times LOOP
        BEGIN
            EXECUTE statement;
        EXCEPTION WHEN SQLSTATE 'MR001' THEN
        END;
        COMMIT;
    END LOOP;
END $$;
SQL

for my $case (
	[ 'a million calls', 'SELECT mixed_calls(10)', 10_000 ],
	[
		'durable calls and rollbacks',
		q{SELECT chain_append('event', 'a', ticket), idem_complete(ticket), pool_define('other', 1),
            instance_create('type', xact => true), CASE WHEN random() < 0.5 THEN guard('made up') END
        FROM idem_begin(random()::text)},
		5000
	])
{
	my ($name, $statement, $times) = @{$case};
	my $session = $node->session;
	my $after = sub {
		$session->run('CALL repeat_committed($1, $2)', $statement, $_[0])->value('SELECT private_bytes()');
	};

	$after->(100);
	my $before = $after->(100);
	cmp_ok($after->($times * $SCALE) - $before, '<', 20 * $times, "$name leave the backend no larger");
}

for my $pair (
	q{SELECT instance_release(ticket) = 'destroyed' FROM instance_acquire('type', n::text)},
	q{SELECT pool_close(ticket) FROM pool_open('pool', n::text, xact => true)},
	q{SELECT ring_admit('', 'actor', n)})
{
	# Measured from within the statement, at its middle and at its end.
	my $half = 100_000 * $SCALE;
	my $sizes = $node->session->column(
		"SELECT private_bytes() FROM (SELECT generate_series(1, 2 * $half) AS n) AS numbers
        WHERE CASE WHEN ($pair) THEN n % $half = 0 END");

	is(scalar @{$sizes}, 2, "$pair, over and over");
	cmp_ok($sizes->[1] - $sizes->[0], '<', 100_000, 'does not grow one transaction');
}

subtest 'a call that evicts or waits does not pile up copies of a large value' => sub {
	my $line = q{jsonb_build_object('id', 1, 'body', repeat('x', 200000))};
	my $fill = q{SELECT count(idem_complete(ticket)) FROM generate_series(1, 700) AS n,
                 idem_begin(random()::text || n)};
	my $start = sub { $node->session->start("SELECT $_[0], private_bytes() AS bytes") };
	my $limit = 12_000_000 + $node->session->value('SELECT private_bytes()');

	$node->configure('morphreg.idem_memory' => '1MB');
	$node->restart;
	my $ticket = $node->value(q{SELECT ticket FROM idem_intercept('{"idempotencyKey": "large", "id": 1}')});
	$node->run("SELECT idem_observe(\$1, $line)", $ticket);

	my $waiter = $start->(q{idem_begin('large', wait => '1h')});
	for (1 .. 100)
	{
		$waiter->wait_until_blocked;
		$node->run(q{SELECT renew($1, '1h')}, $ticket);
	}
	$node->run('SELECT idem_finish($1)', $ticket);
	cmp_ok($waiter->collect_row->{bytes}, '<', $limit, 'not for each wake-up');

	$node->run($fill) for 1 .. 5;
	is($node->value(q{SELECT count(*) FROM idem_keys WHERE key = 'large'}), 0, 'once it is evicted');
	cmp_ok($start->(q{idem_forget('large')})->collect_row->{bytes},
		'<', $limit, 'not for each key that gives way to its receipt');

	$node->run($fill) for 1 .. 5;
	my $command = q{jsonb_build_object('idempotencyKey', 'new', 'id', repeat('x', 200000))};
	cmp_ok($start->("idem_intercept($command)")->collect_row->{bytes}, '<', $limit, 'or to a new key');
};

subtest 'only durable calls write WAL or take a transaction id' => sub {
	my $position = 'SELECT pg_current_wal_insert_lsn() AS wal, pg_snapshot_xmax(pg_current_snapshot()) AS xid';
	my $session = $node->session;
	my $moved_by = sub {
		my $before = $session->row($position);
		my $after = $session->run($_[0])->row($position);
		return join q{ }, grep { $before->{$_} ne $after->{$_} } qw(wal xid);
	};
	my $calls = q{SELECT mixed_calls(10), pool_admit('pool', 'node', 'run'), pool_begin_pass('run', '{}'),
        pool_requeue('pool', 'node', 'run'), idem_lookup('unknown'), guard(ticket), instance_update(ticket, '1')
        FROM instance_create('type', xact => true)};

	# The server writes WAL of its own now and then, so one quiet run is the proof.
	ok(wait_until('a run writes nothing', sub { $moved_by->($calls) eq q{} }), 'the others do neither');
	is($moved_by->(q{SELECT idem_begin('durable')}), 'wal xid', 'a durable key does both');
};

done_testing();
