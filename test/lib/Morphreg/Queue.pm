# Helpers for the TAP tests of pool_enqueue and watch. See also Morphreg::Pool.
package Morphreg::Queue;

use strict;
use warnings;

use Exporter qw(import);
use List::Util qw(pairkeys pairvalues);
use Morphreg::Pool qw(woken);

our @EXPORT_OK = qw(enqueue statuses watching news);

# enqueue(SESSION, SQL ARGUMENT...) returns a ticket for the pool "p", leased for an hour.
sub enqueue
{
	my ($session, @arguments) = @_;

	return $session->value('SELECT ticket FROM pool_enqueue(' . join(', ', q{'p', '1 h'}, @arguments) . ')');
}

# statuses(SESSION, TICKET...) returns words such as "held queued".
sub statuses
{
	my ($session, @tickets) = @_;

	return join q{ }, @{ $session->column('SELECT status FROM watch($1)', \@tickets) };
}

# watching(SESSION, TICKET => SEEN, ...) returns the session, asleep in watch.
sub watching
{
	my ($session, @seen) = @_;

	return $session->start(q{SELECT * FROM watch($1, $2, '1 h')}, [ pairkeys @seen ], [ pairvalues @seen ])
	  ->wait_until_blocked('Extension');
}

# news(SESSION) returns what woke it, such as "1 held, 3 ended".
sub news
{
	my ($session) = @_;

	return join ', ', map { "$_->{n} $_->{status}" } @{ woken($session)->collect_rows };
}

1;
