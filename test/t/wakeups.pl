# A change wakes only those who can act on it, in every kind of wait. The kernel counts
# the wake-ups: each ends with a voluntary context switch.
use strict;
use warnings;

use List::Util qw(sum0);
use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

plan skip_all => 'needs /proc' if !-r '/proc/self/status';

my $WAITERS = 16;
my $HAND_OVERS = 4;
my $MOST_WAKEUPS = 3;

# The sweeper fires timers that are due, which would hide a lost wake-up.
my $node = start_node('main', autovacuum => 'off', 'morphreg.idem_sweep_interval' => '1h');
my $other = $node->session;
my @sessions;
my @waiting;

sub switches_once_asleep
{
	my ($session) = @_;
	my $asleep = qr/^State:\s+S .* ^voluntary_ctxt_switches:\s+(\d+)/msx;

	return wait_until('the backend sleeps',
		sub { (slurp_file('/proc/' . $session->pid . '/status') =~ $asleep)[0] });
}

# line_up(SQL): each session waits in this query, with its number for %d. The sessions are
# new, because the alarm that flushes a used one's statistics would pass for a wake-up.
sub line_up
{
	my ($sql) = @_;

	@sessions = map { $node->session } 1 .. $WAITERS;
	@waiting = map { $sessions[$_]->start($sql =~ s/%d/$_/gr)->wait_until_blocked('Extension') } keys @sessions;
	return;
}

# How often each of those who still wait afterwards was woken meanwhile.
sub wakeups_of_each
{
	my ($event) = @_;
	my %before = map { $_->pid => switches_once_asleep($_) } @waiting;

	$event->();
	return map { switches_once_asleep($_) - $before{ $_->pid } } @waiting;
}

# A backend that is awake may meet a locked partition, which is one more switch. So where
# some have to wake, this counts the backends.
sub woken_by
{
	my ($event) = @_;

	return scalar grep { $_ > 0 } wakeups_of_each($event);
}

# hands_over(WHAT, TICKET, SQL): each call of SQL on the holder's ticket serves the first in line.
sub hands_over
{
	my ($what, $ticket, $sql) = @_;
	my $wakeups = 0;

	$wakeups += 1 + woken_by(
		sub {
			$other->run($sql, $ticket);
			$ticket = shift(@waiting)->collect_row->{ticket} // BAIL_OUT("$what: no ticket");
		}) for 1 .. $HAND_OVERS;
	return cmp_ok($wakeups / $HAND_OVERS, '<=', $MOST_WAKEUPS, "wake-ups for a hand-over by $what");
}

# disturbs_nobody(WHAT, SQL): with n for enough numbers to reach every partition.
sub disturbs_nobody
{
	my ($what, $sql) = @_;

	return cmp_ok(sum0(wakeups_of_each(sub { $other->run("SELECT count(($sql)) FROM generate_series(1, 400) AS n") })),
		'<=', $MOST_WAKEUPS, "wake-ups for $what");
}

sub dismiss
{
	$_->cancel->collect_sqlstate for reverse splice @waiting;
	return $other->run('SELECT reset()');
}

$other->run('SELECT pool_define(n::text, 1) FROM generate_series(1, 400) AS n');
$other->run(q{SELECT pool_define('own ' || n, 1) FROM generate_series(0, $1::int) AS n}, $WAITERS);

my $give_back = 'SELECT pool_close($1)';
my $lapse = q{SELECT renew($1, '5 ms')};
my $open = q{SELECT * FROM pool_open('p', wait => '1 h')};
my $other_pools = q{SELECT pool_close(ticket) FROM pool_open(n::text, lease => '1 min')};

sub fill_pool
{
	my ($size, $overflow) = @_;

	$other->run(q{SELECT pool_define('p', $1, $2)}, $size, $overflow);
	return $other->value(q{SELECT ticket FROM pool_open('p', lease => '30 min')});
}

subtest 'pool_open' => sub {
	my $ticket = fill_pool(1, 0);

	line_up($open);
	disturbs_nobody('other pools', $other_pools);
	disturbs_nobody('renewals', qq{renew('$ticket', interval '30 min' + n * interval '1 s')});
	disturbs_nobody('refusals', q{SELECT outcome FROM pool_open('p', n::text, 'run')});
	disturbs_nobody('withdrawn holds', q{pool_withdraw('run', n::text)});
	cmp_ok(woken_by(sub { shift(@waiting)->cancel->collect_sqlstate }),
		'<', $MOST_WAKEUPS, 'wake-ups when the first gives up');
	hands_over('a close', $ticket, $give_back);
	dismiss();

	$ticket = fill_pool(1, 1);
	$other->run(q{SELECT pool_admit('p', 'node', 'run', lease => '1 h')});
	line_up($open);
	hands_over('a close, with a placement out', $ticket, $give_back);
	dismiss();

	$ticket = fill_pool(0, 1);
	line_up(q{SELECT * FROM pool_open('p', branch => 'b%d', share => true, wait => '1 h', lease => '1 min')});
	hands_over('a lapse, with shared branches', $ticket, $lapse);
	dismiss();

	$ticket = fill_pool(1, 0);
	my $resizer = $node->session->run(q{BEGIN; SELECT pool_define('p', 5)});
	line_up($open);
	hands_over('a close, during a resize', $ticket, $give_back);
	$resizer->run('ROLLBACK');
	dismiss();
};

subtest 'pool_wait' => sub {
	my $tickets = $other->column(q{SELECT ticket FROM generate_series(0, $1::int) AS n, pool_open('own ' || n)},
		$WAITERS);

	$other->run(q{SELECT pool_admit('own ' || n, 'node', 'run ' || n) FROM generate_series(0, $1::int) AS n},
		$WAITERS);
	line_up(q{SELECT pool_wait('run %d', '1 h')});
	disturbs_nobody('other pools', $other_pools);
	disturbs_nobody('other runs', q{SELECT pool_withdraw('r' || n, admission) FROM pool_admit('own 0', 'held', 'r' || n)});
	cmp_ok(woken_by(sub { $other->run($give_back, $tickets->[0]); shift(@waiting)->collect_value }),
		'<', $MOST_WAKEUPS, 'wake-ups for room in one scheduler\'s pool');
	dismiss();

	# The room goes to those in the queue, so the schedulers cannot use it.
	my $ticket = fill_pool(1, 0);
	$other->run(q{SELECT pool_admit('p', 'node', 'run ' || n) FROM generate_series(0, $1::int) AS n}, $WAITERS);
	line_up(q{SELECT pool_wait('run %d', '1 h')});
	unshift @waiting, map { $node->session->start($open)->wait_until_blocked('Extension') } 1 .. $HAND_OVERS;
	my @holders = @waiting;
	hands_over('a close, past the schedulers', $ticket, $give_back);
	dismiss();
};

subtest 'keys' => sub {
	for my $durable (qw(false true))
	{
		my $begin = qq{SELECT ticket FROM idem_begin('k$durable', retry => true, durable => $durable, wait => '1 h')};
		my $ticket = $other->value($begin);

		line_up($begin);
		disturbs_nobody('other keys', qq{SELECT idem_complete(ticket) FROM idem_begin(n || '$durable', durable => $durable)});
		disturbs_nobody('repeats that do not wait', qq{SELECT outcome FROM idem_begin('k$durable', lease => n * interval '1 s')});
		disturbs_nobody('renewals', qq{renew('$ticket', interval '30 min' + n * interval '1 s')});
		hands_over("a release, durable $durable", $ticket, 'SELECT idem_release($1)');
		dismiss();
	}

	my $begin = q{SELECT ticket FROM idem_begin('k', retry => true, durable => false, wait => '1 h')};
	my $ticket = $other->value($begin);
	line_up($begin);
	hands_over('a lapse', $ticket, $lapse);
	dismiss();
};

subtest 'instances' => sub {
	my $acquire = q{SELECT ticket FROM instance_acquire('type', 'key', wait => '1 h', lease => '30 min')};
	my $ticket = $other->value($acquire);

	line_up($acquire);
	disturbs_nobody('other instances', q{SELECT instance_settle(ticket, true) FROM instance_acquire('type', n::text)});
	disturbs_nobody('attachments', q{SELECT instance_release(ticket) FROM instance_attach('type', 'key', n * interval '0')});
	disturbs_nobody('updates', qq{instance_update('$ticket', to_jsonb(n))});
	hands_over('a failed hydration', $ticket, 'SELECT instance_settle($1, false)');
	dismiss();

	for my $end ('SELECT instance_release($1)', $lapse)
	{
		$ticket = $other->value($acquire);
		line_up($acquire);
		hands_over($end, $ticket, $end);
		dismiss();
	}
};

done_testing();
