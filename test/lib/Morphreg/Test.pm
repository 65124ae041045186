# What every TAP test starts with. See also Morphreg::Node and Morphreg::Session.
package Morphreg::Test;

use strict;
use warnings;

use Exporter qw(import);
use Morphreg::Node;
use Morphreg::Wait qw(wait_until);

our @EXPORT_OK = qw(start_node wait_until);

# start_node(NAME, SETTING => VALUE, ...) returns a running, preloaded server
# whose "postgres" database has the extension.
sub start_node
{
	my ($name, %settings) = @_;
	my $node = Morphreg::Node->new($name);

	$node->init;
	$node->configure(%settings);
	$node->start;
	$node->run('CREATE EXTENSION morphreg');
	return $node;
}

1;
