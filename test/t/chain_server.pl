# Chains under load and through a server's life, with the library not preloaded.
use strict;
use warnings;

use Morphreg::Test qw(start_node);
use Test::More;

my $node = start_node('main', shared_preload_libraries => '', deadlock_timeout => '50ms');
my $append = q{SELECT seq FROM chain_append('event', $1, 'x')};
my $verify = q{SELECT chain_verify('event', $1)::text};

subtest 'concurrent appends share no predecessor' => sub {
	my $work = q{SELECT chain_append('event', 'race', 'x'); INSERT INTO commits DEFAULT VALUES;};
	my $raw_lock = q{SELECT pg_advisory_xact_lock(advisory_key('event', 'race'));};

	$node->run('CREATE TABLE commits ()');
	$node->run_pgbench(
		[ ("BEGIN; $work COMMIT;") x 6, ("BEGIN; $raw_lock $work COMMIT;") x 3, "BEGIN; $work ROLLBACK;" ],
		'--client=32', '--transactions=20');

	my $commits = $node->value('SELECT count(*) FROM commits');
	ok($commits > 0 && $commits < 32 * 20, 'some committed and some rolled back');
	is($node->value($verify, 'race'), "(t,$commits,$commits,,)", 'one record for each commit');
	is($node->value('SELECT count(DISTINCT prev_hash) FROM chain_records'),
		$commits, 'each with its own predecessor');
};

subtest 'a deadlock between chains is detected' => sub {
	my ($one, $two) = ($node->session, $node->session);

	$one->run('BEGIN')->run($append, 'left');
	$two->run('BEGIN')->run($append, 'right');
	$one->start($append, 'right')->wait_until_blocked('Lock');
	$two->start($append, 'left');
	is_deeply([ sort $one->collect_sqlstate, $two->collect_sqlstate ],
		[qw(00000 40P01)], 'one of the two fails');
	$_->run('ROLLBACK') for $one, $two;
};

subtest 'the limit follows a reload' => sub {
	my $session = $node->session;

	$node->reconfigure('morphreg.chain_max_locks' => 1);
	$session->run('BEGIN')->run($append, 'first');
	is($session->sqlstate($append, 'second'), '54000', 'a second chain is refused');
	$session->run('ROLLBACK');
	is($session->sqlstate($append, 'second'), '00000', 'until the transaction has ended');
	is($session->sqlstate('SET morphreg.chain_max_locks = 5'), '55P02', 'SET cannot lift it');
};

subtest 'a prepared append keeps its lock, through a crash too' => sub {
	my $session = $node->session;
	my $try = q{SELECT chain_try_lock('event', 'prepared')};

	$session->run('BEGIN')->run($append, 'prepared')->run(q{PREPARE TRANSACTION 'p'});
	is($session->value($try), 0, 'the session no longer takes the lock for its own');
	is($session->value($append, 'other'), 1, 'nor counts it');

	$node->crash;
	is($node->value($verify, 'other'), '(t,1,1,,)', 'a committed record survives');
	$session = $node->session->start($append, 'prepared')->wait_until_blocked('Lock');
	$node->run(q{COMMIT PREPARED 'p'});
	is($session->collect_value, 2, 'the next append waits for the prepared one');
	is($node->value($verify, 'prepared'), '(t,2,2,,)', 'and links to it');
};

subtest 'chain_verify keeps no records in memory, and can be cancelled' => sub {
	my $content = q{repeat('x', 1000000)};
	my $session = $node->session;
	my $peak_kb = sub {
		$session->value(
			q{SELECT substring(pg_read_file('/proc/self/status', 0, 9999, true), 'VmHWM:\s*(\d+)')});
	};

	$node->run("SELECT chain_append('event', 'long', c) FROM $content AS c, generate_series(1, 60)");
	my $before = $peak_kb->();
	is($session->value($verify, 'long'), '(t,60,60,,)', '60 MB of content verifies');
  SKIP:
	{
		# AddressSanitizer sets freed memory aside.
		skip 'cannot measure the peak memory here', 1 if !$before || $ENV{SERVER_PRELOAD};
		cmp_ok($peak_kb->() - $before, '<', 30_000, 'in less than half as much memory');
	}

	# A sequence shows whether the call returned, whatever the rollback undoes.
	$session->run('CREATE SEQUENCE returned');
	my $agent = q{CASE WHEN pg_cancel_backend(pg_backend_pid()) THEN 'long' END};
	is($session->sqlstate("SELECT nextval('returned') FROM (SELECT chain_verify('event', $agent)) v"),
		'57014', 'a cancel ends it');
	is($session->value('SELECT is_called FROM returned'), 0, 'before it returns');
};

subtest 'a standby reads chains and refuses to extend them' => sub {
	my $standby = $node->standby('standby');
	my $head = q{SELECT chain_head('event', 'streamed')::text};

	$node->run($append, 'streamed');
	$standby->catch_up($node);
	is($standby->value($verify, 'streamed'), '(t,1,1,,)', 'chain_verify works');
	is($standby->value($head), $node->value($head), 'chain_head works');
	is($standby->sqlstate("SELECT $_"), '25006', "$_ is refused")
	  for q{chain_lock('event', 'a')}, q{chain_try_lock('event', 'a')},
	  q{chain_append('event', 'a', 'x')};

	$standby->promote;
	is($standby->value($append, 'streamed'), 2, 'after promotion the chain goes on');
	is($standby->value($verify, 'streamed'), '(t,2,2,,)', 'unbroken');
};

done_testing();
