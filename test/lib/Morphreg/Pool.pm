# Helpers for the TAP tests of pools. All work on the pool "p".
package Morphreg::Pool;

use strict;
use warnings;

use Exporter qw(import);
use Morphreg::Wait qw(patience wait_until);

our @EXPORT_OK = qw(fresh_pool take give_back queue_up woken capacity);

# fresh_pool(NODE, POOL, OVERFLOW) ends what the last test left behind.
sub fresh_pool
{
	my ($node, $pool, $overflow) = @_;

	$node->run(q{SELECT reset('pool'), pool_define('p', $1, $2)}, $pool, $overflow);
	return;
}

sub _open_query
{
	my @arguments = @_;

	return 'SELECT * FROM pool_open(' . join(', ', q{'p'}, @arguments) . ')';
}

# take(SESSION, SQL ARGUMENT...) returns pool_open's row.
sub take
{
	my ($session, @arguments) = @_;

	return $session->row(_open_query(@arguments));
}

# give_back(SESSION, ROW)
sub give_back
{
	my ($session, $opened) = @_;

	return $session->value('SELECT pool_close($1)', $opened->{ticket});
}

# queue_up(SESSION, SQL ARGUMENT...) returns the session, asleep in pool_open.
sub queue_up
{
	my ($session, @arguments) = @_;

	return $session->start(_open_query(@arguments, q{wait => '1 h'}))
	  ->wait_until_blocked('Extension');
}

# woken(SESSION) returns the session once its query has finished. The alarm left by an
# earlier statement's timeout wakes any sleeper in the end, so this gives up well before.
sub woken
{
	my ($session) = @_;
	local $ENV{PG_TEST_TIMEOUT_DEFAULT} = patience() / 4;

	wait_until('the sleeper is woken', sub { $session->is_done });
	return $session;
}

# capacity(SESSION, COLUMN...) returns those columns of pool_capacity, with spaces between.
sub capacity
{
	my ($session, @columns) = @_;

	return join q{ }, @{ $session->row(q{SELECT * FROM pool_capacity('p')}) }{@columns};
}

1;
