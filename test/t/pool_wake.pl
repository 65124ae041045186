# Nobody sleeps in pool_open or pool_wait while there is room, however it came about.
use strict;
use warnings;

use Morphreg::Pool qw(fresh_pool take give_back queue_up woken capacity);
use Morphreg::Test qw(start_node);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

my $node = start_node('main');
my $other = $node->session;

# The alarm that flushes a session's statistics, up to 10 seconds after any statement, would
# hide a lost wake-up. Each wait is therefore the first statement of a new session.
my $sleeper;
sub new_sleeper { return $sleeper = $node->session }

sub hold_node
{
	my ($identity, $name, @rest) = @_;
	my $admission = $node->value(q{SELECT admission FROM pool_admit($1, $2, 'r', $3, $4)},
		$identity, $name, @rest[ 0, 1 ]);

	BAIL_OUT("$name is $admission") if $admission ne 'held';
	return;
}

sub start_scheduler
{
	my ($session) = @_;

	return $session->start(q{SELECT pool_wait('r', '1 h')})->wait_until_blocked('Extension');
}

# Each case fills a pool of one, and returns the event that makes room.
sub by_sql
{
	my ($fill, $free) = @_;

	return sub {
		$other->run($fill);
		return sub { $other->run($free) };
	};
}

sub by_ticket
{
	my ($free, $column) = @_;

	return sub {
		my $opened = take($other);
		return sub { $other->run($free, $opened->{ $column // 'ticket' }) };
	};
}

sub by_connection
{
	my ($method, @arguments) = @_;

	return sub {
		my $holder = $node->session;
		take($holder);
		return sub { $holder->$method(@arguments) };
	};
}

my $take = q{SELECT pool_open('p')};
my $place = q{SELECT pool_admit('p', 'rival', 'other')};
my %cases = (
	'a close' => by_ticket('SELECT pool_close($1)'),
	'a lease cut short' => by_ticket(q{SELECT renew($1, '20 ms')}),
	'an eviction' => by_ticket(q{SELECT pool_evict('p', $1)}, 'fence'),
	'a disconnect' => by_connection('disconnect'),
	'a dead client' => by_connection('hang_up'),
	'a terminated holder' => by_connection('terminate'),
	'DISCARD ALL' => by_connection('run', 'DISCARD ALL'),
	'a commit' => by_sql(q{BEGIN; SELECT pool_open('p', xact => true)}, 'COMMIT'),
	'a rollback' => by_sql("BEGIN; $take", 'ROLLBACK'),
	'a rollback to a savepoint' => by_sql("BEGIN; SAVEPOINT s; $take", 'ROLLBACK TO s'),
	'the end of a guard' =>
	  by_sql(q{BEGIN; SELECT guard(ticket), pool_close(ticket) FROM pool_open('p')}, 'COMMIT'),
	'the end of maintenance' => by_sql(
		q{BEGIN; SELECT pool_close(ticket) FROM pool_open('p'); SELECT pool_maintain('p', xact => true)},
		'COMMIT'),
	'a committed resize' => by_sql("$take; BEGIN; SELECT pool_define('p', 2)", 'COMMIT'),
	'more overflow' => by_sql($take, q{SELECT pool_define('p', 1, unlimited => true)}),
	'a drop that rolls back' => by_sql(q{BEGIN; SELECT pool_drop('p')}, 'ROLLBACK'),
	'a pass' => by_sql($place, q{SELECT pool_begin_pass('other', '{}')}),
	'a requeue' => by_sql($place, q{SELECT pool_requeue('p', 'rival', 'other')}),
	'a withdrawal' => by_sql($place, q{SELECT pool_withdraw('other', 'rival')}),
	'a lapsed placement' =>
	  by_sql($place, q{SELECT pool_admit('p', 'rival', 'other', lease => '20 ms')}),
	'a node that moves on' => by_sql($place, q{SELECT pool_admit('q', 'rival', 'other')}),);

sub end_transaction
{
	$other->run('ROLLBACK') if $other->dbh->pg_ping > 1;
	return;
}

for my $event (sort keys %cases)
{
	fresh_pool($node, 1);
	my $make_room = $cases{$event}->();
	queue_up(new_sleeper());
	$make_room->();
	like(woken($sleeper)->collect_row->{outcome}, qr/^(?:slot|overflow)$/, "$event wakes pool_open");
	end_transaction();

	fresh_pool($node, 1);
	$make_room = $cases{$event}->();
	hold_node('p', 'n');
	start_scheduler(new_sleeper());
	$make_room->();
	ok(woken($sleeper)->collect_value, "$event wakes pool_wait");
	end_transaction();
}

subtest 'a stalled holder is replaced on a quiet server, and cannot free its slot again' => sub {
	fresh_pool($node, 1);
	new_sleeper();
	my $stalled = $other->row(
		q{SELECT now() + '300 ms' AS earliest, * FROM pool_open('p', lease => '300 ms')});
	$sleeper->start(
		q{SELECT *, clock_timestamp() >= $1 AS in_time FROM pool_open('p', wait => '1 h')},
		$stalled->{earliest});
	my $next = woken($sleeper)->collect_row;

	is_deeply([ @{$next}{qw(outcome slot warm)} ], [ 'slot', 1, 0 ], 'the waiter gets the slot');
	ok($next->{in_time}, 'not before the lease lapsed');
	cmp_ok($next->{fence}, '>', $stalled->{fence}, 'with a higher fence');
	is(give_back($other, $stalled), 0, "late close $_ is false") for 1 .. 2;
	is(take($node)->{outcome}, 'exhausted', 'and a third caller is refused');
};

subtest 'a committed drop' => sub {
	my ($behind, $scheduler) = map { $node->session } 1 .. 2;

	fresh_pool($node, 0);
	hold_node('p', 'n');
	queue_up($_) for new_sleeper(), $behind;
	start_scheduler($scheduler);
	$other->run(q{BEGIN; SELECT pool_drop('p')});
	is(capacity($node, 'waiting'), 2, 'waits for its commit');
	$other->run('COMMIT');
	is(woken($_)->collect_sqlstate, '42704', 'then fails every waiter') for $sleeper, $behind;
	is(woken($scheduler)->collect_value, 0, 'and ends pool_wait, with nothing held');
	is($node->metric('pool', 'memory_used'), 0, 'leaving nothing');
};

subtest 'pool_wait watches every held node of its run' => sub {
	fresh_pool($node, 0);
	$node->run(q{SELECT pool_define('i' || n, 0) FROM generate_series(1, 20) AS n});
	hold_node("i$_", "n$_") for 1 .. 20;
	for my $i (3, 11, 20)
	{
		start_scheduler(new_sleeper());
		$other->run('SELECT pool_define($1, 1)', "i$i");
		ok(woken($sleeper)->collect_value, "room in identity $i of 20 wakes it");
		$other->run('SELECT pool_define($1, 0)', "i$i");
	}

	start_scheduler(new_sleeper());
	take($other, q{'late'}, q{'r'});
	$other->run(q{SELECT pool_define('p', 1)});
	ok(woken($sleeper)->collect_value, 'so does room for a node that was refused while it slept');

	fresh_pool($node, 1);
	$other->run($place);
	hold_node('p', 'n', 'main', 1);
	start_scheduler(new_sleeper());
	take($other, q{'rival'}, q{'other'}, q{'main'}, 'true');
	ok(woken($sleeper)->collect_value, 'and a session that its node can join');
};

subtest 'room that goes to a waiter does not wake pool_wait' => sub {
	fresh_pool($node, 1);
	my $opened = take($node);
	hold_node('p', 'n');
	my $waiter = queue_up($node->session);
	start_scheduler(new_sleeper());
	give_back($node, $opened);
	woken($waiter)->collect_row;
	$sleeper->wait_until_blocked->cancel;
	is(woken($sleeper)->collect_sqlstate, '57014', 'it sleeps until it is cancelled');

	my $scheduler = start_scheduler($node->session);
	$scheduler->hang_up->wait_until_gone;
	is($node->value('SELECT node FROM pool_holds'), 'n', 'or its client dies; the hold stays');
};

SKIP:
{
	skip 'needs /proc', 2 if !-r '/proc/self/status';
	my $naps = sub {
		return (slurp_file('/proc/' . $_[0]->pid . '/status') =~ /^voluntary\w+:\s+(\d+)/m)[0];
	};

	fresh_pool($node, 0);
	hold_node('p', 'n');
	my %sleepers = (pool_open => queue_up($node->session), pool_wait => start_scheduler($node->session));
	my %before = map { $_ => $naps->($sleepers{$_}) } keys %sleepers;

	$node->run('SELECT pg_sleep(0.4)');
	cmp_ok($naps->($sleepers{$_}) - $before{$_}, '<', 3, "$_ does not poll") for sort keys %sleepers;
	$_->cancel->collect_sqlstate for values %sleepers;
}

done_testing();
