# The owner check while the map changes, on a standby, and without preload.
use strict;
use warnings;

use Morphreg::Shard qw(start_shard take give_up);
use Test::More;

my $node = start_shard('main');
my $call = q{SELECT rate_take('t', 1000, '1s')};

sub locking_session
{
	return $node->session->run(q{SET morphreg.owner_check = 'public.owns_and_locks'});
}

subtest 'no answer is kept' => sub {
	my $session = $node->session;

	take($node, 't');
	$session->run($call);
	give_up($node, 't');
	is($session->sqlstate($call), 'MR002', 'beyond the transaction');

	take($node, 't');
	$session = locking_session()->run('BEGIN')->run('SAVEPOINT s')->run($call)->run('ROLLBACK TO s');
	give_up($node, 't');
	is($session->sqlstate($call), 'MR002', 'or a rollback to a savepoint, which frees the map');
};

subtest 'a function that locks its map' => sub {
	take($node, 't');
	my $caller = locking_session()->run('BEGIN')->run($call);
	my $mover = $node->session->run('BEGIN')->start('DELETE FROM tenants')->wait_until_blocked;

	$caller->run('COMMIT');
	is($mover->collect_sqlstate, '00000', 'makes a change of owner wait for calls in flight');
	$caller->start($call)->wait_until_blocked;
	is($node->value('SELECT count(*) >= 0 FROM rates'), 1, 'and waits with no partition locked');
	$mover->run('COMMIT');
	is($caller->collect_sqlstate, 'MR002', 'and then gives the new answer');
};

subtest 'an old snapshot' => sub {
	take($node, 't');
	my @sessions = map { $_->run('BEGIN ISOLATION LEVEL REPEATABLE READ')->run('TABLE tenants') }
	  ($node->session, locking_session());
	my $lock = $node->session->run('SELECT pg_advisory_lock(1)');
	my $long = $node->session->start(q{SELECT rate_take('t' || pg_advisory_xact_lock(1)::text, 1000, '1s')});

	$long->wait_until_blocked;
	give_up($node, 't');
	$lock->disconnect;
	is($long->collect_sqlstate, 'MR002', "a long statement's does not count");
	is($sessions[0]->sqlstate($call), 'MR002', "nor a transaction's, for a STABLE function");
	is($sessions[1]->sqlstate($call), '40001', 'and one that locks its row fails');
};

subtest 'a call that slept while the owner changed' => sub {
	take($node, 't')->run(q{SELECT pool_define('t', 1)});
	$node->run(q{CREATE FUNCTION echo(args jsonb) RETURNS jsonb LANGUAGE sql RETURN args});
	my $holder = $node->session->run(q{SET morphreg.owner_check = ''});
	my $seat = $holder->value(q{SELECT ticket FROM pool_open('t')});
	my $build = $holder->value(q{SELECT ticket FROM instance_acquire('type', 't')});

	$holder->run('BEGIN')->run(q{SELECT idem_begin('a', namespace => 't'), idem_run('b', 'echo', '1', 't')});
	my %sleepers = map { $_ => $node->session->start("SELECT $_, wait => '1h')")->wait_until_blocked } (
		q{pool_open('t'},
		q{instance_acquire('type', 't'},
		q{instance_attach('type', 't'},
		q{idem_begin('a', namespace => 't', retry => true},
		q{idem_run('b', 'echo', '1', 't'},
		"watch('{$build}', '{pending}'");

	give_up($node, 't');
	$holder->run('ROLLBACK')->run('SELECT pool_close($1), instance_settle($2, true)', $seat, $build);
	is($sleepers{$_}->collect_sqlstate, 'MR002', s/[(].*//r) for sort keys %sleepers;
	is($holder->value(q{SELECT in_use FROM pool_capacity('t')}), 0, 'and it holds nothing');
};

subtest 'the sweeper asks nothing' => sub {
	take($node, 't')->run(q{SELECT idem_run('brief', 'echo', '1', 't', ttl => '1ms')});
	give_up($node, 't');
	ok($node->wait_for(q{SELECT NOT EXISTS (SELECT FROM idem_receipts WHERE key = 'brief')}), 'and does its work');
};

subtest 'a standby' => sub {
	take($node, 't')->run(q{SELECT chain_append('event', 't', 'x')});
	my $standby = $node->standby('standby');

	is($standby->value(q{SELECT seq FROM chain_head('event', 't')}), 1, 'answers for what its primary owns');
	is($standby->sqlstate(q{SELECT chain_head('event', 'u')}), 'MR002', 'and not for the rest');
	is($standby->value(q{SELECT ring_admit('u', 'a', 1)}), 0, 'nor admits them to its own rings');
	$standby->stop;
};

subtest 'without preload' => sub {
	$node->configure(shared_preload_libraries => '');
	$node->restart;
	is($node->value(q{SELECT seq FROM chain_append('event', 't', 'y')}), 2, 'chains work');
	is($node->session->sqlstate(q{SELECT chain_append('event', 'u', 'y')}), 'MR002', 'and ask');
	is($node->sqlstate('SELECT shard_export()'), '55000', 'but no export leaves the other primitives out');

	$node->run(q{CREATE ROLE app LOGIN; GRANT SELECT ON tenants TO app; SELECT grant_access('app')});
	my $app = $node->session(user => 'app')->run(q{SET client_min_messages = error; SET morphreg.owner_check = ''});
	is($app->sqlstate(q{SELECT chain_append('event', 'u', 'y')}),
		'MR002', 'a user cannot clear the setting before the library is loaded');
};

subtest 'a bad setting in the file' => sub {
	$node->configure(shared_preload_libraries => 'morphreg', 'morphreg.owner_check' => 'not a name');
	$node->restart;
	is($node->sqlstate($call), '42602', 'is an error after a restart too');
};

done_testing();
