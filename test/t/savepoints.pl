# Any number of savepoints, each with a key, a ticket or a pool definition, cannot fill
# the server's lock table, and each is undone with its own savepoint.
use strict;
use warnings;

use Morphreg::Sample qw(memory_used);
use Morphreg::Test qw(start_node);
use Test::More;

my $DEPTH = 300;
my $node = start_node('main');
my ($writer, $rival) = map { $node->session } 1 .. 2;
my $most_locks = $node->value('SHOW max_locks_per_transaction');

# The server itself takes a lock for each open savepoint that has written a row.
sub locks_held
{
	return $node->value(q{SELECT count(*) FROM pg_locks WHERE pid = $1 AND locktype <> 'transactionid'},
		$writer->pid);
}

sub nest
{
	my ($call) = @_;

	return $writer->run(join q{;}, 'BEGIN',
		map { ("SAVEPOINT s$_", 'SELECT ' . $call =~ s/%d/$_/gr) } 1 .. $DEPTH);
}

sub clean_up
{
	$node->run('SELECT idem_forget(key) FROM idem_keys');
	return $node->run(q{SELECT reset(); SELECT pool_drop(identity) FROM pools WHERE identity <> 'any'});
}

$node->run(q{SELECT pool_define('any', 0, unlimited => true)});

my $done = q{SELECT count(*) FROM idem_keys WHERE state = 'done'};
my %cases = (
	'durable keys' => [ q{idem_complete(ticket) FROM idem_begin('%d')}, $done ],
	'other keys' => [ q{idem_complete(ticket) FROM idem_begin('%d', durable => false)}, $done ],
	'sessions' => [ q{guard(ticket) FROM pool_open('any')}, 'SELECT count(*) FROM pool_sessions' ],
	'instances' => [
		q{instance_settle(ticket, true) FROM instance_acquire('type', '%d')},
		q{SELECT count(*) FROM instances WHERE hydration = 'healthy'}
	],
	'pools' => [ q{pool_define('%d', 1)}, q{SELECT count(*) FROM pools, pool_capacity(pools.identity) AS c WHERE c.pool = 1} ],
	'sizes of one pool' => [ q{pool_define('one', %d)}, q{SELECT pool FROM pool_capacity('one')} ]);

for my $what (sort keys %cases)
{
	my ($call, $count) = @{ $cases{$what} };

	nest($call);
	cmp_ok(locks_held(), '<=', $most_locks, "$what: open savepoints keep to one transaction's share of locks");
	is($node->value(q{SELECT count(*) FROM pg_locks WHERE locktype = 'transactionid'}), 0, 'and take no ids')
	  if $call !~ /pool_define/;
	$writer->run('ROLLBACK TO s251; RELEASE s100; SAVEPOINT other; ROLLBACK TO other; COMMIT');
	is($node->value($count), 250, 'a rollback undoes just its own');
	clean_up();

	nest("$call; RELEASE s%d");
	cmp_ok(locks_held(), '<', 10, 'released savepoints keep no locks');
	$writer->run('ROLLBACK');
	is($node->value(q{SELECT count(*) FROM pool_sessions}) + $node->value($done), 0, 'and go with the transaction');
	clean_up();
	is(memory_used($node), 0, 'no memory is lost');
}

subtest 'a rival waits for a claim at any depth' => sub {
	for my $case ([ 5, 'ROLLBACK TO s5', 1 ], [ 250, 'ROLLBACK TO s5', 1 ], [ 250, 'ROLLBACK', 1 ], [ 250, 'COMMIT', 0 ])
	{
		my ($depth, $end, $is_new) = @{$case};

		nest(q{pool_define('%d', 1)});
		$rival->start('SELECT pool_define($1, 2)', $depth)->wait_until_blocked('Lock');
		$writer->run($end);
		is($rival->collect_value, $is_new, "at depth $depth, until $end");
		$writer->run('ROLLBACK') if $end =~ /TO/;
		clean_up();
	}

	nest(q{idem_begin('%d')});
	$rival->start(q{SELECT outcome FROM idem_begin('250', retry => true, wait => '1 h')})->wait_until_blocked;
	$writer->run('ROLLBACK TO s250');
	is($rival->collect_value, 'new', 'and for a key, until its own savepoint is rolled back');
	$writer->run('ROLLBACK');
};

done_testing();
