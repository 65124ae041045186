# Idempotency calls for TAP tests. WHO is a node or a session, and the options
# are idem_begin's arguments, by name.
package Morphreg::Idem;

use strict;
use warnings;

use Carp qw(croak);
use Exporter qw(import);
use Morphreg::Wait qw(wait_until);

our @EXPORT_OK = qw(begin_query reserve complete answer outcome state_of await_filter);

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

# await_filter(NODE) returns once most new keys are told apart without reading the table.
sub await_filter
{
	my ($node) = @_;
	my $scans = q{SELECT pg_stat_get_xact_numscans('idem_receipts_pkey'::regclass)};

	return wait_until(
		'the filter covers the table',
		sub {
			my $before = $node->run('BEGIN')->value($scans);

			$node->run(q{SELECT count(*) FROM generate_series(1, 100) AS n, idem_lookup('unknown ' || n)});
			my $read = $node->value($scans) - $before;

			# A reload ends the launcher's nap.
			$node->run('COMMIT; SELECT pg_reload_conf()');
			$read < 10;
		});
}

1;
