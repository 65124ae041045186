package Morphreg::Wait;

use strict;
use warnings;

use Carp qw(croak);
use Exporter qw(import);
use Time::HiRes qw(sleep time);

our @EXPORT_OK = qw(wait_until patience);

# Seconds after which something that should have happened is a failure.
sub patience
{
	return $ENV{PG_TEST_TIMEOUT_DEFAULT} || 60;
}

# wait_until(WHAT, CODE) returns CODE's first true result, or dies.
sub wait_until
{
	my ($what, $condition) = @_;
	my $deadline = time + patience();

	while (time < $deadline)
	{
		my $result = $condition->();
		return $result if $result;
		sleep 0.01;
	}
	croak "timed out waiting until $what";
}

1;
