# Work that grows with a store lets go of its lock as it goes, can be cancelled, leaves
# nothing behind when it is, and takes little private memory.
use strict;
use warnings;

use Morphreg::Sample qw(memory_used);
use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

# Enough for some tens of milliseconds, which takes fewer under the sanitizers.
my $N = $ENV{SERVER_PRELOAD} ? 10_000 : 30_000;
my $node = start_node(
	'main',
	'morphreg.pool_memory' => '64MB',
	'morphreg.ring_capacity' => 1_000_000,
	autovacuum => 'off',
	jit => 'off',
	work_mem => '256kB');
my $worker = $node->session;

sub each_of
{
	my ($call) = @_;

	return $node->run("SELECT count(*) FROM (SELECT $call FROM generate_series(1, $N) AS n OFFSET 0) AS calls");
}

# Returns its SQLSTATE. The cancel comes after so many milliseconds.
sub cut_short
{
	my ($sql, $milliseconds) = @_;

	return $worker->sqlstate("SET LOCAL statement_timeout = $milliseconds; $sql");
}

# Repeats the work with a timeout that grows, until a cancel has left it part done. A
# busy machine may let it finish instead, and then it starts over.
sub is_cancellable
{
	my ($what, $fill, $work, $remaining) = @_;
	my $part_done;

	for (1 .. 10)
	{
		$node->run('SELECT reset()');
		$fill->();
		my $all = $remaining->();

		for (my $timeout = 1; !$part_done && cut_short($work, $timeout) eq '57014'; $timeout++)
		{
			$part_done = $remaining->() < $all * 0.99 && $remaining->() > $all * 0.01;
		}
		last if $part_done;
	}
	ok($part_done, "a cancel lands in $what");
	$worker->run($work);
	cmp_ok($remaining->(), '<', 10, 'the next call finishes it');
	$node->run('SELECT reset()');
	return is(memory_used($node), 0, 'and no memory is lost');
}

sub entries
{
	my ($primitive, $metric) = @_;

	return sub { $node->metric($primitive, $metric // 'entries') };
}

$node->run(q{SELECT pool_define('large', $1), pool_define('full', 1)}, $N);

my $sessions = sub { each_of(q{pool_open('large', lease => '1 h')}) };
my $holds = sub { $node->run(q{SELECT pool_open('full')}); each_of(q{pool_admit('full', n::text, 'run')}) };
my $placements = sub { each_of(q{pool_admit('large', n::text, 'run')}) };
my $instances = sub { each_of(q{instance_acquire('type', n::text)}) };
my $keys = sub { each_of(q{idem_begin(n::text, durable => false)}) };
my $ring = sub { each_of(q{ring_admit('n', 'actor', n, 'name')}) };
my $slots = sub { $sessions->(); $node->run(q{SELECT pool_evict('large', fence) FROM pool_sessions}) };
my $kilobytes = sub { $node->metric('pool', 'memory_used') / 1024 };

is_cancellable('a reset of sessions', $sessions, q{SELECT reset('pool')}, entries('pool'));
is_cancellable('a reset of idle slots', $slots, q{SELECT reset('pool')}, $kilobytes);
is_cancellable('a reset of nodes', $holds, q{SELECT reset('pool')}, entries('pool'));
is_cancellable('a reset of instances', $instances, q{SELECT reset('directory')}, entries('directory'));
is_cancellable('a reset of keys', $keys, q{SELECT reset('idempotency')}, entries('idempotency'));
is_cancellable('a reset of one ring', $ring, q{SELECT reset('ring')}, entries('ring'));
is_cancellable('a pass', $placements, q{SELECT pool_begin_pass('run', '{}')}, entries('pool'));
is_cancellable(
	'the eviction of a shared session',
	sub { each_of(q{pool_open('large', branch => 'b', share => true)}) },
	q{SELECT pool_evict('large', fence) FROM pool_open('large', branch => 'b', share => true)},
	entries('pool', 'tickets'));
is_cancellable(
	'the eviction of a shared instance',
	sub { each_of(q{instance_acquire('type', 'key')}) },
	q{SELECT instance_evict(id) FROM (SELECT current_setting('test.id')::bigint AS id) AS last},
	sub {
		my $id = $node->value('SELECT id FROM instances');
		$worker->run(q{SELECT set_config('test.id', $1, false)}, $id) if $id;
		return $node->metric('directory', 'tickets');
	});

subtest 'leases that lapse at once' => sub {
	my $cancelled = 0;

	$worker->run(q{SELECT pool_capacity('large')});

	# Any look at the store would finish the work, so this counts the cancels instead.
	# On a busy machine the leases lapse while they are still being taken, so later tries allow longer.
	for my $seconds (0.5, 0.5, 1, 1, 2, 2, 4, 8, 16, 32)
	{
		my $end = $node->value('SELECT now() + make_interval(secs => $1)', $seconds);

		$node->run(q{SELECT count(*) FROM (SELECT pool_open('large', lease => greatest($2 - clock_timestamp(), '1 ms'))
            FROM generate_series(1, $1::int)) AS opened}, $N, $end);
		$node->wait_for(q{SELECT now() - interval '10 ms' > $1}, $end);
		$cancelled = 0;
		$cancelled++ while cut_short(q{SELECT pool_capacity('large')}, 1 + int($cancelled / 5)) eq '57014';
		last if $cancelled >= 4;
	}
	cmp_ok($cancelled, '>=', 4, 'cancels land, and each call goes on where the last stopped');
	is($node->value(q{SELECT in_use FROM pool_capacity('large')}), 0, 'until all have lapsed');
	$node->run('SELECT reset()');
};

subtest 'others get in during long work' => sub {
	$node->run(<<'SQL');
CREATE FUNCTION stages_seen() RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    seen bigint[] := '{}';
BEGIN
    WHILE seen[1] IS DISTINCT FROM 0 LOOP
        seen := (SELECT in_use || array_remove(seen, in_use) FROM pool_capacity('large'));
        PERFORM pg_sleep(0.001);
    END LOOP;
    RETURN cardinality(seen);
END $$
SQL
	my $seen = 0;

	for (1 .. 10)
	{
		$sessions->();
		$worker->start('SELECT stages_seen()')->wait_until_blocked('Timeout');
		$node->run('SELECT reset()');
		last if ($seen = $worker->collect_value) >= 6;
	}
	cmp_ok($seen, '>=', 6, 'a call on the same pool sees a reset at several stages');
};

sub peak_kilobytes
{
	my ($session) = @_;

	return (slurp_file('/proc/' . $session->pid . '/status') =~ /^VmPeak:\s+(\d+)/m)[0];
}

subtest 'long results' => sub {
	for my $case (
		[ $holds, 'pool_holds', 'pool_nodes', q{pool_surface_waits('run')} ],
		[ $placements, 'pool_placements' ],
		[ $sessions, 'pool_sessions' ],
		[ $instances, 'instances', q{instance_keys('type')} ],
		[ $keys, 'idem_keys' ])
	{
		my ($fill, @results) = @{$case};

		$fill->();
		for my $result (@results)
		{
			my $reader = $node->session->run('SELECT count(*) FROM stats');
			my $measures = !$ENV{SERVER_PRELOAD} && -r '/proc/self/status';
			my $before = $measures && peak_kilobytes($reader);

			is($reader->value("SELECT count(*) FROM $result"), $N, "$result has every row");
			cmp_ok(peak_kilobytes($reader) - $before, '<', 3000, 'in little memory') if $measures;
		}

		# The error comes from the middle of the walk.
		$worker->run(q{SET temp_file_limit = '64kB'});
		is($worker->sqlstate("SELECT count(*) FROM $results[0]"), '53400', 'it spills as it goes');
		$worker->run('RESET temp_file_limit; SELECT reset()');
		is(memory_used($node), 0, 'and an error there leaves nothing behind');
	}
};

subtest 'a large ring that changes while it is read' => sub {
	$node->run(q{SELECT count(ring_admit('n', 'actor', n)) FROM generate_series(1, 3000) AS n});
	$node->run(<<'SQL');
CREATE PROCEDURE churn() LANGUAGE plpgsql AS $$ BEGIN
    LOOP PERFORM ring_admit('n', 'actor', ceil(random() * 3000)::int); COMMIT; END LOOP;
END $$
SQL
	my $writer = $node->session->start('CALL churn()');
	my $admitted = $node->metric('ring', 'admitted');

	wait_until('the writer runs', sub { $node->metric('ring', 'admitted') > $admitted });
	is_deeply(
		$node->column(q{SELECT DISTINCT (SELECT count(*) || ' ' || count(DISTINCT id) FROM ring_snapshot('n', 'actor', n))
            FROM generate_series(5000, 5100) AS n}),
		['3000 3000'],
		'shows each id once');
	$writer->cancel->collect_sqlstate;
};

done_testing();
