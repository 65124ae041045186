# Idempotency calls for TAP tests. WHO is a node or a session, and the options
# are idem_begin's arguments, by name.
package Morphreg::Idem;

use strict;
use warnings;

use Carp qw(croak);
use Exporter qw(import);

our @EXPORT_OK = qw(begin_query reserve complete answer outcome state_of);

# begin_query(KEY, OPTION => VALUE, ...) returns the SQL and its parameters.
sub begin_query
{
	my ($key, %options) = @_;
	my @names = sort keys %options;
	my $named = join q{}, map { ", $names[$_] => \$" . ($_ + 2) } keys @names;

	return ("SELECT * FROM idem_begin(\$1$named)", $key, @options{@names});
}

# reserve(WHO, KEY, OPTION...) returns the ticket, or dies.
sub reserve
{
	my ($who, @call) = @_;
	my $result = $who->row(begin_query(@call));

	return $result->{ticket} // croak "key $call[0] is $result->{outcome}";
}

# complete(WHO, TICKET, REPLY) returns the SQLSTATE.
sub complete
{
	my ($who, $ticket, $reply) = @_;

	return $who->sqlstate('SELECT idem_complete($1, $2)', $ticket, $reply);
}

# answer(WHO, KEY, REPLY, OPTION...) begins and completes a key.
sub answer
{
	my ($who, $key, $reply, @options) = @_;

	$who->run('SELECT idem_complete($1, $2)', reserve($who, $key, @options), $reply);
	return;
}

# outcome(WHO, KEY, OPTION...) returns the outcome, followed by any reply.
sub outcome
{
	my ($who, @call) = @_;
	my $result = $who->row(begin_query(@call));

	return join q{ }, $result->{outcome}, $result->{reply} // ();
}

sub state_of
{
	my ($who, $key) = @_;

	return $who->value('SELECT state FROM idem_lookup($1)', $key) // 'unknown';
}

1;
