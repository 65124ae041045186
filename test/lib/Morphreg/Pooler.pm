# A real PgBouncer, in transaction mode, for the role "app".
package Morphreg::Pooler;

use strict;
use warnings;

use Exporter qw(import);
use IPC::Run;
use Morphreg::Node;
use Morphreg::Wait qw(wait_until);
use PostgreSQL::Test::Utils qw(append_to_file);

our @EXPORT_OK = qw(start_pooler);

my $pgbouncer;

END
{
	local $? = $?;
	$pgbouncer->kill_kill if $pgbouncer;
}

# start_pooler(NODE, SERVER CONNECTIONS) returns a node that is never started, and lends
# PgBouncer a directory, a socket and sessions.
sub start_pooler
{
	my ($node, $connections) = @_;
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
default_pool_size = $connections
server_round_robin = 1
INI

	local $ENV{PATH} = "$ENV{PATH}:/usr/sbin";
	$pgbouncer = IPC::Run::start([ 'pgbouncer', "$directory/pgbouncer.ini" ], '&>', $pooler->logfile);

	# Its socket file appears a moment before it listens.
	wait_until('PgBouncer answers',
		sub { system('pg_isready', '--quiet', '--username=app', '--dbname=' . $pooler->connstr('postgres')) == 0 });
	return $pooler;
}

1;
