# What a rollback undoes in the directory and the ring, and what it leaves. Every
# kind of rollback must give the same result.
use strict;
use warnings;

use Morphreg::Test qw(start_node);
use Test::More;

my $node = start_node('main');
my $session = $node->session;

$node->run(<<'SQL');
CREATE TABLE held (role text, id bigint, ticket text);
CREATE FUNCTION ticket(who text) RETURNS text RETURN (SELECT ticket FROM held WHERE role = who);
CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);

CREATE PROCEDURE set_up() LANGUAGE sql AS $$
    SELECT reset();
    DELETE FROM held;
    INSERT INTO held SELECT 'creator', id, ticket FROM instance_acquire('doc', 'k');
    INSERT INTO held SELECT 'guest', id, ticket FROM instance_attach('doc', 'k');
    INSERT INTO held SELECT 'draft', id, ticket FROM instance_create('note');
    SELECT ring_admit('app', 'ann', 'old', 'name');
$$;

CREATE PROCEDURE in_block(call text, fails boolean) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE call;
    IF fails THEN RAISE 'undo'; END IF;
EXCEPTION WHEN raise_exception THEN
END $$;
SQL

my $SNAPSHOT = <<'SQL';
SELECT (SELECT string_agg((key, attachments, hydration, state)::text, ' ' ORDER BY id)
        FROM instances WHERE type = 'doc') AS docs,
       (SELECT string_agg((key, attachments)::text, ' ' ORDER BY id)
        FROM instances WHERE type = 'note') AS notes,
       (SELECT string_agg(concat_ws('=', id, name), ' ') FROM ring_snapshot('app', 'ann')) AS ring
SQL
my %before = (docs => '(k,2,pending,)', notes => '(,0)', ring => 'old=name');
my $UUID = 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11';

# A call, and what differs from %before: for others at once, after a commit, and after a rollback.
my @cases = (
	map({ [ $_->[0], $_->[1], $_->[1], {} ] }
		[ q{instance_acquire('doc', 'new')}, { docs => '(k,2,pending,) (new,1,pending,)' } ],
		[ q{instance_attach('doc', 'k', lease => '1h')}, { docs => '(k,3,pending,)' } ],
		[ q{instance_create('note')}, { notes => '(,0) (,0)' } ]),
	[ q{instance_attach('doc', 'k', xact => true)}, { docs => '(k,3,pending,)' }, {}, {} ],
	[
		q{instance_settle(ticket('guest'), true, '1')}, {},
		{ docs => '(k,2,healthy,1)' }, { docs => '(k,2,poisoned,)' }
	],
	[ q{instance_promote(ticket('draft'), 'n')}, ({ notes => '(n,1)' }) x 2, { notes => '(,1)' } ],
	[ q{ring_admit('app', 'ann', 'old', 'new')}, {}, { ring => 'old=new' }, {} ],
	[
		qq{ring_observe('app', 'ann', 'merge', '{"kept_id": "$UUID"}')}, {},
		{ ring => "$UUID old=name" }, {}
	],
	map({ [ $_->[0], ($_->[1]) x 3 ] }
		[ q{instance_settle(ticket('guest'), false)}, { docs => '(k,2,poisoned,)' } ],
		[ q{instance_release(ticket('guest'))}, { docs => '(k,1,pending,)' } ],
		[ q{renew(ticket('guest'), '1ms'), pg_sleep(0.002)}, { docs => '(k,1,pending,)' } ],
		[ q{instance_update(ticket('guest'), '1')}, { docs => '(k,2,pending,1)' } ],
		[ q{instance_unfile(ticket('guest'))}, { docs => '(,2,pending,)' } ],
		[ q{instance_evict(id) FROM held WHERE role = 'draft'}, { notes => undef } ],
		[ q{ring_forget('app', 'ann', 'old')}, { ring => undef } ],
		[ q{ring_clear('app', 'ann')}, { ring => undef } ],
		[ q{reset()}, { docs => undef, notes => undef, ring => undef } ]));

# What follows BEGIN, with @ for the call.
my %commits = (
	'COMMIT' => '@; COMMIT',
	'RELEASE' => 'SAVEPOINT s; @; RELEASE s; COMMIT',
	'a block that succeeds' => 'CALL in_block($$@$$, false); COMMIT',
	'a later ROLLBACK TO' => '@; SAVEPOINT s; ROLLBACK TO s; COMMIT',
	'a sibling that fails' => 'CALL in_block($$@$$, false); CALL in_block($$SELECT$$, true); COMMIT');
my %rollbacks = (
	'ROLLBACK' => '@; ROLLBACK',
	'ROLLBACK TO' => 'SAVEPOINT s; @; ROLLBACK TO s; COMMIT',
	'an outer ROLLBACK TO' => 'SAVEPOINT s; SAVEPOINT t; @; RELEASE t; ROLLBACK TO s; COMMIT',
	'ROLLBACK after RELEASE' => 'SAVEPOINT s; @; RELEASE s; ROLLBACK',
	'an exception' => 'CALL in_block($$@$$, true); COMMIT',
	'a commit that fails' => '@; INSERT INTO deferred VALUES (1), (1); COMMIT');

sub seen_after
{
	my ($call, $script) = @_;

	$node->run('CALL set_up()');
	my $sqlstate = $session->sqlstate('BEGIN; ' . $script =~ s/@/SELECT $call/r);
	$sqlstate eq ($script =~ /deferred/ ? '23505' : '00000') or BAIL_OUT($session->error);
	return $node->row($SNAPSHOT);
}

for my $case (@cases)
{
	my $call = shift @{$case};
	my ($at_once, $committed, $undone) = map { +{ %before, %{$_} } } @{$case};

	is_deeply(seen_after($call, q{@}), $at_once, "$call: before the commit");
	$session->run('ROLLBACK');
	is_deeply(seen_after($call, $commits{$_}), $committed, "$call: $_") for sort keys %commits;
	is_deeply(seen_after($call, $rollbacks{$_}), $undone, "$call: $_") for sort keys %rollbacks;

	is_deeply(seen_after($call, 'SAVEPOINT s; @; ROLLBACK TO s'), $undone, "$call: undone at once");
	is_deeply($session->row($SNAPSHOT), $undone, "$call: for its own transaction too");
	$session->run('COMMIT');
}

done_testing();
