# One lasting connection, in autocommit mode, with morphreg on its search_path.
#
# A query is SQL followed by the values of $1, $2, ... Booleans come back as 1
# and 0, NULL as undef, arrays as references and jsonb as text. Errors die,
# except in the methods that return an SQLSTATE.
package Morphreg::Session;

use strict;
use warnings;

use Carp qw(croak);
use DBD::Pg qw(:async);
use DBI;
use English qw(-no_match_vars $PID);
use Morphreg::Wait qw(patience wait_until);
use Scalar::Util qw(weaken);
use Socket qw(SHUT_RDWR);

# Report errors at the line of the test.
our @CARP_NOT = qw(Morphreg::Node Morphreg::Wait);

# DBD::Pg can crash when it frees a statement whose query is still running, or
# whose connection global destruction has freed first. So free them in good time.
my @sessions;

END
{
	$_->_free_statement for grep { defined } @sessions;
}

sub DESTROY { my ($self) = @_; return $self->_free_statement }

# The timeout turns a hang into a failure. Its alarm also wakes a sleeping
# backend, which would hide a lost wake-up, so it comes after patience has run out.
sub server_options
{
	return sprintf '-c search_path=public,morphreg -c statement_timeout=%ds', 2 * patience();
}

sub new
{
	my ($class, $node, %options) = @_;
	local $ENV{PGOPTIONS} = server_options();
	my $dbh = DBI->connect(
		'dbi:Pg:' . $node->connstr($options{dbname} // 'postgres'),
		$options{user} // 'postgres',
		undef, { AutoCommit => 1, PrintError => 0, AutoInactiveDestroy => 1 })
	  or croak 'could not connect: ' . DBI->errstr;

	$dbh->{pg_placeholder_dollaronly} = 1;
	$dbh->{pg_errorlevel} = 1;

	my $self = bless { dbh => $dbh, node => $node, pid => $dbh->{pg_pid}, process => $PID }, $class;
	weaken $self->{node};
	push @sessions, $self;
	weaken $sessions[-1];
	return $self;
}

sub pid      { my ($self) = @_; return $self->{pid} }
sub dbh      { my ($self) = @_; return $self->{dbh} }
sub is_alive { my ($self) = @_; return $self->{dbh}->pg_ping > 0 }

# The last failure's text, with its DETAIL and HINT lines.
sub error { my ($self) = @_; return $self->{error} }

# Sends a query without waiting for it. Follow with a collect method.
sub start
{
	my ($self, $sql, @values) = @_;

	$self->_execute({ pg_async => PG_ASYNC }, $sql, @values) or $self->_fail;
	return $self;
}

# Whether the started query has finished.
sub is_done
{
	my ($self) = @_;

	# A broken connection is an error here, and collect reports it.
	return $self->{dbh}->pg_ready || $self->{dbh}->err ? 1 : 0;
}

# Returns once the started query sleeps with this wait_event_type; by default
# Extension or Lock. Dies if the query finishes instead.
sub wait_until_blocked
{
	my ($self, $type) = @_;
	my $sql = 'SELECT wait_event_type = ANY ($2) FROM pg_stat_activity WHERE pid = $1';

	wait_until(
		"this blocks: $self->{sql}",
		sub {
			croak "finished without blocking: $self->{sql}" if $self->is_done;
			$self->{node}->value($sql, $self->pid, [ $type // qw(Extension Lock) ]);
		});
	return $self;
}

sub collect_sqlstate
{
	my ($self) = @_;

	wait_until("this finishes: $self->{sql}", sub { $self->is_done });
	return defined $self->{statement}->pg_result ? '00000' : $self->_failure;
}

sub collect_rows
{
	my ($self) = @_;

	$self->collect_sqlstate eq '00000' or $self->_fail;
	return $self->_fetch({});
}

sub collect_row { my ($self) = @_; return $self->collect_rows->[0] }

sub collect_value
{
	my ($self) = @_;

	$self->collect_sqlstate eq '00000' or $self->_fail;
	return _first_column($self->_fetch([]))->[0];
}

# The query's SQLSTATE; 00000 if it succeeds.
sub sqlstate
{
	my ($self, @query) = @_;

	return $self->_execute({}, @query) ? '00000' : $self->{sqlstate};
}

sub run
{
	my ($self, @query) = @_;

	$self->_execute({}, @query) or $self->_fail;
	return $self;
}

sub rows   { my ($self, @query) = @_; return $self->run(@query)->_fetch({}) }
sub row    { my ($self, @query) = @_; return $self->rows(@query)->[0] }
sub column { my ($self, @query) = @_; return _first_column($self->run(@query)->_fetch([])) }
sub value  { my ($self, @query) = @_; return $self->column(@query)->[0] }

# Says goodbye, and waits until the backend has left.
sub disconnect
{
	my ($self) = @_;

	$self->_free_statement;
	$self->{dbh}->disconnect;
	return $self->wait_until_gone;
}

# Cuts the socket, as when a client dies. This works in mid-query too.
sub hang_up
{
	my ($self) = @_;

	open my $socket, '+<&', $self->{dbh}{pg_socket} or croak "could not duplicate the socket: $!";
	shutdown $socket, SHUT_RDWR;
	close $socket or croak "could not close the socket: $!";
	return $self;
}

sub cancel    { my ($self) = @_; return $self->_signal('pg_cancel_backend') }
sub terminate { my ($self) = @_; return $self->_signal('pg_terminate_backend')->wait_until_gone }

# A backend leaves pg_stat_activity before all its exit callbacks have run, so
# this watches the process.
sub wait_until_gone
{
	my ($self) = @_;

	wait_until("backend $self->{pid} has exited", sub { !kill 0, $self->pid });
	return $self;
}

sub _free_statement
{
	my ($self) = @_;
	my $statement = delete $self->{statement} or return;

	# A forked child must leave its parent's connection alone.
	if ($self->{process} == $PID && $self->{dbh}{Active} && $self->{dbh}{pg_async_status} == 1)
	{
		$self->hang_up if $self->{dbh}{pg_socket} >= 0;
		$statement->pg_result;
	}
	return;
}

sub _signal
{
	my ($self, $function) = @_;

	$self->{node}->run("SELECT $function(\$1)", $self->pid);
	return $self;
}

sub _execute
{
	my ($self, $attributes, $sql, @values) = @_;

	$self->{sql} = $sql;
	delete $self->{statement};
	$self->{statement} = $self->{dbh}->prepare($sql, $attributes);
	return 1 if $self->{statement} && defined $self->{statement}->execute(@values);
	$self->_failure;
	return 0;
}

sub _fetch
{
	my ($self, $shape) = @_;

	return $self->{statement}{NUM_OF_FIELDS} ? $self->{statement}->fetchall_arrayref($shape) : [];
}

sub _first_column
{
	my ($rows) = @_;

	return [ map { $_->[0] } @{$rows} ];
}

sub _failure
{
	my ($self) = @_;

	$self->{error} = $self->{dbh}->errstr;
	return $self->{sqlstate} = $self->{dbh}->state;
}

sub _fail
{
	my ($self) = @_;

	croak "$self->{sqlstate} $self->{error}\nin: $self->{sql}\n";
}

1;
