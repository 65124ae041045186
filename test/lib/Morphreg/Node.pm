# A PostgreSQL::Test::Cluster with what morphreg's tests need.
package Morphreg::Node;

use strict;
use warnings;

use parent 'PostgreSQL::Test::Cluster';

use Carp qw(croak);
use IPC::Run;
use Morphreg::Session;
use Morphreg::Wait qw(wait_until);
use PostgreSQL::Test::Utils qw(append_to_file slurp_file system_or_bail);

# The superuser of the template, for psql, pg_dump and the rest.
$ENV{PGUSER} = 'postgres';    ## no critic (RequireLocalizedPunctuationVars)

# Copying the sandbox's data directory is much faster than initdb.
sub init
{
	my ($self) = @_;
	my $install = $self->install_path // $ENV{MORPHREG_INSTALL}
	  // croak 'run this test with scripts/run-tests';

	mkdir $self->backup_dir;
	system_or_bail('cp', '-Rp', "$install/template", $self->data_dir);
	$self->configure(port => $self->port, unix_socket_directories => $self->host);
	return;
}

# configure(SETTING => VALUE, ...) takes effect at the next start.
sub configure
{
	my ($self, %settings) = @_;

	$self->append_conf('postgresql.conf', "$_ = '$settings{$_}'") for sort keys %settings;
	return;
}

# reconfigure(SETTING => VALUE, ...) reloads. Once it returns, every session's
# next statement sees the new values.
sub reconfigure
{
	my ($self, %settings) = @_;
	my $load_time = sub { $self->session->value('SELECT pg_conf_load_time()') };
	my $before = $load_time->();

	# The postmaster signals its children before it accepts another connection.
	$self->configure(%settings);
	$self->reload;
	wait_until('the configuration is reloaded', sub { $load_time->() ne $before });

	my $error = $self->value(
		'SELECT name FROM pg_file_settings WHERE error IS NOT NULL AND name = ANY ($1)',
		[ keys %settings ]);
	croak "a reload could not change $error" if defined $error;
	return;
}

# session(dbname => ..., user => ...) opens a new connection.
sub session
{
	my ($self, %options) = @_;

	return Morphreg::Session->new($self, %options);
}

# The node's own connection to "postgres", opened again after a restart.
sub own_session
{
	my ($self) = @_;

	delete $self->{own_session} if $self->{own_session} && !$self->{own_session}->is_alive;
	return $self->{own_session} //= $self->session;
}

sub run      { my ($self, @query) = @_; return $self->own_session->run(@query) }
sub value    { my ($self, @query) = @_; return $self->own_session->value(@query) }
sub row      { my ($self, @query) = @_; return $self->own_session->row(@query) }
sub rows     { my ($self, @query) = @_; return $self->own_session->rows(@query) }
sub column   { my ($self, @query) = @_; return $self->own_session->column(@query) }
sub sqlstate { my ($self, @query) = @_; return $self->own_session->sqlstate(@query) }

# wait_for(SQL, PARAMETER...) repeats a query until its value is true.
sub wait_for
{
	my ($self, @query) = @_;

	return wait_until($query[0], sub { $self->value(@query) });
}

sub metric
{
	my ($self, $primitive, $metric) = @_;

	return $self->value('SELECT value FROM morphreg.stats WHERE primitive = $1 AND metric = $2',
		$primitive, $metric) // croak "no metric $metric for $primitive";
}

# crash(PID) kills a backend, by default an idle one, and waits for recovery.
sub crash
{
	my ($self, $pid) = @_;
	my $offset = -s $self->logfile;

	kill('KILL', $pid // $self->own_session->pid) or croak "could not kill the backend: $!";
	wait_until('the server has recovered',
		sub { slurp_file($self->logfile, $offset) =~ /reinitializing.*ready[ ]to[ ]accept/sx });
	return;
}

# standby(NAME, SETTING => VALUE, ...) returns a running streaming standby.
sub standby
{
	my ($self, $name, %settings) = @_;
	my $standby = Morphreg::Node->new($name);

	$self->backup($name);
	$standby->init_from_backup($self, $name, has_streaming => 1);
	$standby->configure(%settings);
	$standby->start;
	return $standby;
}

# Waits until this standby has replayed all that PRIMARY has flushed.
sub catch_up
{
	my ($self, $primary) = @_;

	return $self->wait_for('SELECT pg_last_wal_replay_lsn() >= $1',
		$primary->value('SELECT pg_current_wal_flush_lsn()'));
}

# run_pgbench([SCRIPT, ...], OPTION...) returns pgbench's report, or dies if a
# client failed.
sub run_pgbench
{
	my ($self, $scripts, @options) = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir();

	for my $i (keys @{$scripts})
	{
		append_to_file("$directory/$i.sql", $scripts->[$i]);
		push @options, "--file=$directory/$i.sql";
	}

	local $ENV{PGOPTIONS} = Morphreg::Session::server_options();
	my $report;
	IPC::Run::run([ 'pgbench', '--no-vacuum', @options, $self->connstr('postgres') ],
		'&>', \$report)
	  or croak "pgbench failed: $report";
	return $report;
}

1;
