# Behind PgBouncer with 5 server connections, 500 tasks in four processes pass through a
# tenant's pool, a global pool and a rate limit, while one process is killed.
use strict;
use warnings;

use Carp qw(croak);
use List::Util qw(max min);
use Morphreg::Pooler qw(start_pooler);
use Morphreg::Test qw(start_node wait_until);
use POSIX qw(_exit);
use Test::More;
use Time::HiRes qw(time);

my ($TENANT_LIMIT, $GLOBAL_LIMIT, $RATE, $BURST) = (3, 6, 200, 10);
my $WORK_SECONDS = 0.005;
my $VICTIM = 3;

my $node = start_node('main', fsync => 'off');
$node->run(
	q{CREATE TABLE tasks (id int PRIMARY KEY, process int, tenant text, priority int,
        tenant_ticket text, tenant_fence bigint, global_ticket text, global_fence bigint,
        started bigint, started_at timestamptz, finished bigint);
      INSERT INTO tasks SELECT n, n % 4, 'tenant ' || n % 5, n % 3 + n % 5 FROM generate_series(1, 500) AS n;
      CREATE SEQUENCE moments;
      CREATE ROLE app LOGIN;
      ALTER ROLE app SET search_path = public, morphreg;
      GRANT ALL ON tasks, moments TO app;
      SELECT grant_access('app'), pool_define('global', 0);
      SELECT pool_define(tenant, 0) FROM tasks GROUP BY tenant});
my $pooler = start_pooler($node, 5);

sub join_queue
{
	my ($session, $task, $stage) = @_;

	$task->{stage} = $stage;
	$task->{ticket} = $session->value(
		qq{UPDATE tasks SET ${stage}_ticket = (SELECT ticket FROM pool_enqueue(\$2, '1 h', priority, 1, id::text))
           WHERE id = \$1 RETURNING ${stage}_ticket},
		$task->{id}, $stage eq 'tenant' ? $task->{tenant} : 'global');
	return;
}

sub take_turn
{
	my ($session, $task, $news) = @_;

	$news->{status} eq 'held' or croak "task $task->{id} is $news->{status}";
	$session->run("UPDATE tasks SET $task->{stage}_fence = \$2 WHERE id = \$1", $task->{id}, $news->{fence});
	return join_queue($session, $task, 'global') if $task->{stage} eq 'tenant';

	my $delay = $session->value(q{SELECT delay FROM rate_take('provider', $1, '1 s', 1, $2, '1 h')}, $RATE, $BURST);
	@{$task}{qw(stage due)} = ('delayed', time + $delay);
	return;
}

sub advance
{
	my ($session, $task) = @_;

	if ($task->{stage} eq 'delayed')
	{
		$session->run(
			q{UPDATE tasks SET started = nextval('moments'), started_at = clock_timestamp()
              WHERE id = $1 AND guard(tenant_ticket) AND guard(global_ticket)}, $task->{id});
		@{$task}{qw(stage due)} = ('running', time + $WORK_SECONDS);

		# It hangs in mid-task, with a server connection, until it is killed.
		$session->run(q{SELECT watch($1, '{held}', '1 h')}, [ $task->{ticket} ]) if $task->{process} == $VICTIM;
		return;
	}
	$session->value(
		q{UPDATE tasks SET finished = nextval('moments') WHERE id = $1
          RETURNING pool_close(global_ticket) AND pool_close(tenant_ticket)}, $task->{id})
	  or croak "task $task->{id} lost its room";
	$task->{stage} = 'done';
	return;
}

# One connection serves all of a process's tasks.
sub work
{
	my ($process) = @_;
	my $session = $pooler->session(user => 'app');
	my @tasks = @{ $session->rows('SELECT id, process, tenant FROM tasks WHERE process = $1 ORDER BY id', $process) };

	join_queue($session, $_, 'tenant') for @tasks;
	while (@tasks = grep { $_->{stage} ne 'done' } @tasks)
	{
		my @queued = grep { !$_->{due} } @tasks;
		my @timed = grep { $_->{due} } @tasks;
		my $wait = max(0, min(3600, map { $_->{due} - time } @timed));
		my $news = $session->rows('SELECT * FROM watch($1, $2, $3)',
			[ map { $_->{ticket} } @queued ], [ ('queued') x @queued ], sprintf '%.6f s', $wait);

		take_turn($session, $queued[ $_->{n} - 1 ], $_) for @{$news};
		advance($session, $_) for grep { $_->{due} <= time } @timed;
	}
	return 1;
}

my %pids;

END { kill 'KILL', values %pids }

for my $process (0 .. 3)
{
	$pids{$process} = fork // croak "could not fork: $!";
	next if $pids{$process};
	_exit(0) if eval { work($process) };
	diag($@);
	_exit(1);
}

# Everything is watched through the pooler, so each look is an unrelated query that must be answered.
my $bystander = $pooler->session(user => 'app');

sub observe
{
	my ($what, $sql, @values) = @_;

	return ok(wait_until($what, sub { $bystander->start($sql, @values)->collect_value }), $what);
}

my $asleep = q{(SELECT count(*) FROM pg_stat_activity WHERE usename = 'app' AND wait_event_type = 'Extension')};
observe('500 tasks wait, on four connections', "SELECT count(*) = 500 AND $asleep = 4 FROM pool_holds");

# Tenant 0 is full from the start.
my $hog = $node->value(q{SELECT ticket FROM pool_enqueue('tenant 0', '1 h', 99, $1)}, $TENANT_LIMIT);
$node->run('SELECT pool_define(tenant, $1) FROM tasks GROUP BY tenant', $TENANT_LIMIT);
observe('each other tenant sends its limit on to the global pool',
	q{SELECT waiting = $1 FROM pool_capacity('global')}, 4 * $TENANT_LIMIT);
my $first_wave = $node->column(q{SELECT node FROM pool_holds WHERE identity = 'global'});

my $began = $node->value(q{SELECT clock_timestamp(), pool_define('global', $1)}, $GLOBAL_LIMIT);
observe('one process hangs in mid-task', 'SELECT count(started) > 0 FROM tasks WHERE process = $1', $VICTIM);
kill 'KILL', $pids{$VICTIM};
waitpid delete $pids{$VICTIM}, 0;

# Its leases run out now. Short ones from the start could lapse on a busy machine.
$node->run(q{UPDATE tasks SET finished = nextval('moments') WHERE process = $1 AND started > 0}, $VICTIM);
$node->run(
	q{SELECT renew(ticket, '100 ms') FROM tasks, unnest(ARRAY[tenant_ticket, global_ticket]) AS ticket
      WHERE process = $1 AND ticket IS NOT NULL}, $VICTIM);

my $all_done = 'SELECT bool_and(finished IS NOT NULL) FROM tasks WHERE process <> $1';
observe('a full tenant delays no other', "$all_done AND tenant <> 'tenant 0'", $VICTIM);
is($node->value(q{SELECT count(tenant_fence) FROM tasks WHERE tenant = 'tenant 0'}), 0, 'while all its own tasks wait');
$node->run('SELECT pool_close($1)', $hog);
observe('every task of the living processes runs', $all_done, $VICTIM);
for my $process (sort keys %pids)
{
	waitpid delete $pids{$process}, 0;
	is($?, 0, "process $process met no error");
}
observe('nothing stays held or queued', 'SELECT NOT EXISTS (TABLE pool_sessions) AND NOT EXISTS (TABLE pool_holds)');

my $most_at_once = q{SELECT max((SELECT count(*) FROM tasks AS o
    WHERE t.started BETWEEN o.started AND o.finished AND (o.tenant = t.tenant OR $1))) FROM tasks AS t};
cmp_ok($node->value($most_at_once, 0), '<=', $TENANT_LIMIT, 'no tenant passed its limit');
cmp_ok($node->value($most_at_once, 1), '<=', $GLOBAL_LIMIT, 'nor all together theirs');

# One to spare, since the rate limit and these times are on different clocks.
cmp_ok(
	$node->value(
		q{SELECT max(n - extract(epoch FROM started_at - $1) * $2)
          FROM (SELECT started_at, row_number() OVER (ORDER BY started_at) AS n FROM tasks) AS s}, $began, $RATE),
	'<=', $BURST + 1, 'nor the rate');

is( $node->value(
		q{SELECT count(*) FROM tasks AS a JOIN tasks AS b ON a.priority > b.priority
          WHERE a.tenant = b.tenant AND a.tenant_fence > b.tenant_fence
             OR ARRAY[a.id, b.id] <@ $1::int[] AND a.global_fence > b.global_fence}, $first_wave),
	0, 'of tasks that waited together, none was served before a higher priority');

done_testing();
