# Behind PgBouncer in transaction mode, each transaction may reach another backend.
use strict;
use warnings;

use IPC::Run;
use List::Util qw(uniq);
use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(append_to_file);
use Test::More;

my $node = start_node('main');
$node->run(q{CREATE ROLE app LOGIN; ALTER ROLE app SET search_path = morphreg;
    SELECT grant_access('app'), pool_define('pool', 1)});

# A node that is never started lends PgBouncer a directory, a socket and sessions.
my $pooler = Morphreg::Node->new('pooler');
my $directory = $pooler->basedir;
append_to_file("$directory/users", qq{"app" ""\n});
append_to_file("$directory/pgbouncer.ini", <<"INI");
[databases]
postgres = host=@{[ $node->host ]} port=@{[ $node->port ]}
[pgbouncer]
unix_socket_dir = @{[ $pooler->host ]}
listen_port = @{[ $pooler->port ]}
auth_type = trust
auth_file = $directory/users
ignore_startup_parameters = options
pool_mode = transaction
default_pool_size = 3
server_round_robin = 1
INI

local $ENV{PATH} = "$ENV{PATH}:/usr/sbin";
my $pgbouncer = IPC::Run::start([ 'pgbouncer', "$directory/pgbouncer.ini" ], '&>', $pooler->logfile);

END
{
	local $? = $?;
	$pgbouncer->kill_kill if $pgbouncer;
}

# Its socket file appears a moment before it listens.
wait_until('PgBouncer answers',
	sub { system('pg_isready', '--quiet', '--username=app', '--dbname=' . $pooler->connstr('postgres')) == 0 });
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
