# However a transaction ends, its key replays if and only if its order exists.
use strict;
use warnings;

use Morphreg::Idem qw(answer begin_query reserve);
use Morphreg::Test qw(start_node);
use Test::More;

# Only a session that asks for it waits for the synchronous standby.
my $node = start_node(
	'main',
	synchronous_standby_names => 'standby',
	synchronous_commit => 'local',
	wal_writer_delay => '10s',
	autovacuum => 'off');
$node->run(
	q{CREATE TABLE orders (key text, serial int UNIQUE DEFERRABLE INITIALLY DEFERRED);
      INSERT INTO orders VALUES ('taken', 1)});

# Returns a session whose open transaction has made an order and answered its key.
sub place
{
	my ($key, $opening) = @_;
	my $session = $node->session->run($opening // 'BEGIN');
	my $ticket = reserve($session, $key);

	$session->run('INSERT INTO orders VALUES ($1)', $key);
	$session->run(q{SELECT idem_complete($1, '1')}, $ticket);
	return $session;
}

# Either "1 replay" or "0 new" is consistent.
sub verdict
{
	my ($server, $key) = @_;

	return $server->value('SELECT count(*) FROM orders WHERE key = $1', $key) . q{ }
	  . $server->row(begin_query($key, retry => 1))->{outcome};
}

# The commit is in the WAL, and waits for a standby that is not there.
sub unconfirmed
{
	my ($key) = @_;
	my $session = place($key, 'BEGIN; SET synchronous_commit = on')->start('COMMIT');

	$node->wait_for(q{SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = $1},
		$session->pid);
	return $session;
}

# The commit has begun, and waits to check a constraint.
sub stuck_in_commit
{
	my ($key) = @_;
	my $rival = $node->session->run(q{BEGIN; INSERT INTO orders VALUES ('rival', 2)});
	my $session = place($key)->run('UPDATE orders SET serial = 2 WHERE key = $1', $key);

	return ($session->start('COMMIT')->wait_until_blocked('Lock'), $rival);
}

place('commit')->run('COMMIT');
is(verdict($node, 'commit'), '1 replay', 'COMMIT');

place('rollback')->run('ROLLBACK');
is(verdict($node, 'rollback'), '0 new', 'ROLLBACK');

place('savepoint', 'BEGIN; SAVEPOINT s')->run('ROLLBACK TO s; COMMIT');
is(verdict($node, 'savepoint'), '0 new', 'ROLLBACK TO');

is(place('deferred')->run(q{INSERT INTO orders VALUES ('twin', 1)})->sqlstate('COMMIT'),
	'23505', 'a deferred constraint fails');
is(verdict($node, 'deferred'), '0 new', 'and takes the answer with it');

# This failure comes after the receipt has been written.
my @skewed = map { place("skew $_", 'BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE orders') } 0, 1;
is_deeply([ map { $_->sqlstate('COMMIT') } @skewed ], [qw(00000 40001)], 'the orders conflict');
is(verdict($node, 'skew 1'), '0 new', 'a serialization failure at commit');

place('dropped')->hang_up->wait_until_gone;
is(verdict($node, 'dropped'), '0 new', 'a connection dropped before COMMIT');

place('unheard')->start('COMMIT')->hang_up->wait_until_gone;
is(verdict($node, 'unheard'), '1 replay', 'a connection dropped after sending it');

my $cancelled = unconfirmed('cancelled');
$cancelled->dbh->{PrintWarn} = 0;
$cancelled->cancel->collect_sqlstate;
is(verdict($node, 'cancelled'), '1 busy', 'a cancelled wait for the standby');

{
	my $idle = place('before');
	my ($stuck, $rival) = stuck_in_commit('during');
	my $logged = unconfirmed('logged');

	place('after')->run('COMMIT');
	my @unflushed = map { "unflushed $_" } 1 .. 3;
	place($_, 'BEGIN; SET synchronous_commit = off')->run('COMMIT') for @unflushed;

	$node->crash($logged->pid);

	# DBD::Pg can crash when it destroys a handle whose query met a server crash.
	$_->collect_sqlstate for $stuck, $logged;
	is(verdict($node, 'before'), '0 new',    'kill -9 before the commit');
	is(verdict($node, 'during'), '0 new',    'kill -9 in the commit, before its WAL record');
	is(verdict($node, 'logged'), '1 replay', 'kill -9 in the commit, after its WAL record');
	is(verdict($node, 'after'),  '1 replay', 'kill -9 after the commit');
	like(verdict($node, $_), qr/^(0 new|1 replay)$/, 'kill -9 with synchronous_commit off')
	  for @unflushed;
}

subtest 'a key that is not durable takes no transaction id and writes no WAL' => sub {
	my $position = 'SELECT (pg_current_snapshot(), pg_current_wal_insert_lsn())';
	my $round = 0;
	my $is_silent = sub {
		my ($durable) = @_;
		my $key = 'silent ' . $round++;
		my $before = $node->value($position);

		$node->run(q{SELECT renew($1, '1h'), idem_release($1)}, reserve($node, $key, durable => $durable));
		answer($node, $key, '1', durable => $durable);
		$node->run('SELECT idem_forget($1) FROM idem_begin($1)', $key);
		return $before eq $node->value($position);
	};

	# The server writes a little WAL of its own now and then.
	ok(scalar(grep { $is_silent->(0) } 1 .. 5), 'from begin to forget');
	ok(!$is_silent->(1), 'unlike a durable one');
};

my $standby = $node->standby('standby');

subtest 'an answer is not replayed before the synchronous standby has it' => sub {
	$standby->stop;
	my $committer = unconfirmed('sync');
	my $waiter = $node->session;

	$node->run('SELECT reset()');
	is(verdict($node, 'sync'), '0 busy', 'a repeat is busy');
	is($node->value(q{SELECT state FROM idem_lookup('sync')}), 'in_flight', 'lookup agrees');
	$waiter->start(begin_query('sync', wait => '1h'))->wait_until_blocked;
	$standby->start;
	is($committer->collect_sqlstate, '00000', 'the standby confirms');
	is($waiter->collect_row->{outcome}, 'replay', 'and then it replays');
};

$standby->stop;
place('async')->run('COMMIT');
$node->stop('immediate');
$standby->configure(synchronous_standby_names => q{});
$standby->start;
$standby->promote;
is(verdict($standby, 'sync'),  '1 replay', 'a failover keeps a confirmed order and its key');
is(verdict($standby, 'async'), '0 new',    'and loses an unreplicated order with its key');

done_testing();
