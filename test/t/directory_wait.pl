# Waiting for a pending or guarded instance.
use strict;
use warnings;

use List::Util qw(any uniq);
use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;
use Time::HiRes qw(time);

# The sweeper fires timers that are due, which would hide a lost wake-up.
my $node = start_node('main', autovacuum => 'off', 'morphreg.idem_sweep_interval' => '1h');
my $creator = $node->session;

my $ACQUIRE = q{SELECT * FROM instance_acquire('doc', $1, wait => '1 day')};
my $SUCCEED = q{SELECT instance_settle($1, true, '"built"')};

# The alarm that flushes a session's statistics, up to 10 seconds after any statement, would
# hide a lost wake-up. Each wait is therefore the first statement of a new session.
sub start_waiting
{
	my ($key, $count) = @_;
	my @sessions = map { $node->session } 1 .. $count;

	$_->start($ACQUIRE, $key) for @sessions;
	$_->wait_until_blocked('Extension') for @sessions;
	return @sessions;
}

sub attachments
{
	my ($key) = @_;

	return $node->value(q{SELECT attachments FROM instance_lookup('doc', $1)}, $key);
}

# Until a waiter returns, this sends the server nothing that could wake one.
sub exactly_one_takes_over
{
	my ($why, $old, @waiters) = @_;

	wait_until('a waiter returns', sub { any { $_->is_done } @waiters });
	my ($winner) = grep { $_->is_done } @waiters;
	my $new = $winner->collect_row;
	$winner->run($SUCCEED, $new->{ticket});

	my @others = map { $_->collect_row } grep { $_ != $winner } @waiters;
	ok($new->{created} && $new->{id} > $old->{id}, "$why: a waiter creates, with a higher id");
	is_deeply(
		[ uniq map { "@{$_}{qw(id created hydration)}" } @others ],
		["$new->{id} 0 healthy"],
		"$why: the rest wait for its success");
	return;
}

subtest 'a success' => sub {
	my $ticket = $creator->row($ACQUIRE, 'success')->{ticket};
	my ($one) = start_waiting('success', 1);

	is(attachments('success'), 1, 'a waiter holds nothing');
	is( $node->value('SELECT wait_event FROM pg_stat_activity WHERE pid = $1', $one->pid),
		$node->value('SHOW server_version_num') >= 170_000 ? 'MorphregDirectory' : 'Extension',
		'and shows a wait event');

	$creator->run('BEGIN')->run($SUCCEED, $ticket);
	my $two = $node->session->start(q{SELECT * FROM instance_attach('doc', 'success', '100000 years')})
	  ->wait_until_blocked;
	$creator->run('COMMIT');
	is("@{$_->collect_row}{qw(created hydration state version)}",
		'0 healthy "built" 2', 'the commit wakes a waiter')
	  for $one, $two;
};

subtest 'the deadline' => sub {
	$node->run($ACQUIRE, 'slow');
	my ($one) = start_waiting('slow', 1);
	my $two = $node->session;
	my $switches = sub {
		return (slurp_file('/proc/' . $one->pid . '/status') =~ /^voluntary_\w+:\s*(\d+)/m)[0];
	};

	my $before = $^O eq 'linux' && $switches->();
	my $start = time;
	my $row = $two->start(q{SELECT * FROM instance_acquire('doc', 'slow', wait => '500ms')})->collect_row;

	cmp_ok(time - $start, '>=', 0.5, 'a wait lasts until its deadline');
	is("@{$row}{qw(created hydration)}", '0 pending', 'and then takes the pending instance');
	is(attachments('slow'), 2, 'as an attachment');
  SKIP:
	{
		skip 'needs /proc', 1 if $^O ne 'linux';
		cmp_ok($switches->() - $before, '<=', 1, 'meanwhile another waiter has not polled');
	}
	$one->cancel->collect_sqlstate;
	is($node->row(q{SELECT * FROM instance_attach('doc', 'unknown', '1 day')}),
		undef, 'attach does not wait for a key to appear');
};

# How a creator fails: its ticket's arguments, and what it does while two wait.
my %failures = (
	'a failure' => [ q{}, 'SELECT instance_settle($1, false)' ],
	'a release' => [ q{}, 'SELECT instance_release($1)' ],
	'unfiling' => [ q{}, 'SELECT instance_unfile($1)' ],
	'a rollback' => [ q{}, 'ROLLBACK' ],
	'an undone success' => [ q{}, 'SAVEPOINT s', $SUCCEED, 'ROLLBACK TO s' ],
	'the end of an xact ticket' => [ ', xact => true', 'COMMIT' ],
	'DISCARD ALL' => [ q{}, 'COMMIT', 'DISCARD ALL' ],
	'a first lease' => [ q{}, q{SELECT renew($1, '20ms')} ],
	'a shortened lease' => [ q{, lease => '1 day'}, q{SELECT renew($1, '20ms')} ],
	'eviction' => [ q{}, 'SELECT instance_evict(max(id)) FROM instances' ],
	'reset' => [ q{}, 'SELECT reset()' ]);

for my $failure (sort keys %failures)
{
	my ($arguments, @statements) = @{ $failures{$failure} };

	# A guest keeps the instance in being, poisoned. Without one it is destroyed.
	for my $key ($failure, "$failure, with a guest")
	{
		my $old =
		  $creator->run('BEGIN')->row("SELECT * FROM instance_acquire('doc', \$1$arguments)", $key);

		$node->run(q{SELECT instance_attach('doc', $1)}, $key) if $key ne $failure;
		my @waiters = start_waiting($key, 2);
		$creator->run($_, /\$1/ ? $old->{ticket} : ()) for @statements;
		exactly_one_takes_over($key, $old, @waiters);
		$creator->run('ROLLBACK') if $creator->dbh->pg_ping != 1;
	}
}

subtest 'a lease that was running before the wait' => sub {
	my @waiters = map { $node->session } 1 .. 2;
	my $old = $node->row(q{SELECT * FROM instance_acquire('doc', 'stalled', lease => '200ms')});

	$_->start($ACQUIRE, 'stalled') for @waiters;
	exactly_one_takes_over('a lapse', $old, @waiters);
};

subtest 'a dead creator does not block its key' => sub {
	my $doomed = $node->session->run($ACQUIRE, 'orphan');
	my $guest = $node->session;

	$guest->start(q{SELECT * FROM instance_attach('doc', 'orphan', '1 day')})->wait_until_blocked;
	$doomed->hang_up;
	is($guest->collect_row, undef, 'a waiting attach misses');

	$doomed = $node->session;
	my $old = $doomed->row($ACQUIRE, 'orphan');
	my @waiters = start_waiting('orphan', 32);
	$doomed->terminate;
	exactly_one_takes_over('32 waiters', $old, @waiters);
	is(attachments('orphan'), 32, 'each has one attachment');
};

subtest 'an interrupted wait leaves nothing' => sub {
	my $old = $node->row($ACQUIRE, 'interrupted');
	my ($killed, $vanished, $cancelled, $patient) = start_waiting('interrupted', 4);
	my $impatient = $node->session;

	is($cancelled->cancel->collect_sqlstate, '57014', 'a wait can be cancelled');
	is($impatient->run(q{SET statement_timeout = '50ms'})->sqlstate($ACQUIRE, 'interrupted'),
		'57014', 'and obeys statement_timeout');
	$killed->terminate;
	$vanished->hang_up->wait_until_gone;
	is(attachments('interrupted'), 1, 'they, a killed waiter and a vanished client hold nothing');

	# The same session, to show that it can join the line again.
	$cancelled->start($ACQUIRE, 'interrupted')->wait_until_blocked('Extension');
	$node->run('SELECT instance_release($1)', $old->{ticket});
	exactly_one_takes_over('afterwards', $old, $patient, $cancelled);
};

subtest 'a successor waits for a guard' => sub {
	my $old = $node->row(q{SELECT * FROM instance_acquire('doc', 'guarded', host => true)});

	$node->run($SUCCEED, $old->{ticket});
	$creator->run('BEGIN')->run('SELECT guard($1)', $old->{ticket});
	$node->run('SELECT instance_unfile($1)', $old->{ticket});
	is($node->sqlstate(q{SELECT instance_acquire('doc', 'guarded', wait => '20ms')}),
		'55P03', 'until its deadline');
	my @waiters = start_waiting('guarded', 2);
	$creator->run('COMMIT');
	exactly_one_takes_over('or the commit', $old, @waiters);
};

done_testing();
