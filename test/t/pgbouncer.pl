# Behind PgBouncer in transaction mode, each transaction may reach another backend.
use strict;
use warnings;

use List::Util qw(uniq);
use Morphreg::Pooler qw(start_pooler);
use Morphreg::Test qw(start_node wait_until);
use Test::More;

my $node = start_node('main');
$node->run(q{CREATE ROLE app LOGIN; ALTER ROLE app SET search_path = morphreg;
    SELECT grant_access('app'), pool_define('pool', 1)});

my $pooler = start_pooler($node, 3);
my ($client, @others) = map { $pooler->session(user => 'app') } 1 .. 3;

# Three transactions at once make it open three backends.
$_->run('BEGIN') for $client, @others;
$_->run('COMMIT') for $client, @others;

my $free = q{SELECT admits = 1 AND instance_count() = 0 FROM pool_capacity('pool')};

for my $case (
	[ q{pool_open('pool', lease => '1h')}, 'pool_close($1)' ],
	[ q{instance_acquire('type', 'key', lease => '1h')}, q{instance_release($1) = 'destroyed'} ],
	[ q{idem_begin('durable')}, 'idem_complete($1)' ],
	[ q{idem_begin('volatile', durable => false)}, 'idem_complete($1)' ])
{
	my ($take, $give_back) = @{$case};
	my $taken = $client->row("SELECT ticket, pg_backend_pid() AS pid FROM $take");
	my @steps = map { $client->row("SELECT $_ AS ok, pg_backend_pid() AS pid", $taken->{ticket}) }
	  q{renew($1, '1h')}, $give_back;

	is_deeply([ map { $_->{ok} } @steps ], [ 1, 1 ], "$take is renewed and given back");
	is(scalar(uniq map { $_->{pid} } $taken, @steps), 3, 'on three backends');
}
is($client->value($free), 1, 'nothing stays held');

subtest 'a transaction ticket does not stay with the backend' => sub {
	my $take = q{BEGIN; SELECT pool_open('pool', xact => true), instance_create('type', xact => true)};

	for my $end (qw(COMMIT ROLLBACK))
	{
		$client->run($take);
		is($others[0]->value($free), 0, 'it is held during the transaction');
		$client->run($end);
		is($others[0]->value($free), 1, "and free after $end");
	}

	my $doomed = $pooler->session(user => 'app')->run($take);
	$client->start(q{SELECT outcome FROM pool_open('pool', wait => '1min', xact => true)});
	wait_until('the client waits', sub { $node->metric('pool', 'waiting') });
	$doomed->hang_up;
	is($client->collect_value, 'slot', 'a client that dies in mid-transaction makes way');
};

subtest 'a lease outlives what a pooler does to its backends' => sub {
	my $taken = $client->row(q{SELECT ticket, pg_backend_pid() AS pid FROM pool_open('pool', lease => '1h')});

	$node->run('SELECT pg_terminate_backend($1, 60000)', $taken->{pid});
	is($client->value('SELECT pool_close($1)', $taken->{ticket}), 1, 'closing one');

	my $direct = $node->session->run(q{SELECT instance_create('leased', lease => '1h'), instance_create('not')});
	$direct->run('DISCARD ALL');
	is_deeply($node->column('SELECT type FROM instances'), ['leased'], 'or DISCARD ALL, which ends the others');
};

done_testing();
