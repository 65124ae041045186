# The SQL examples of each page run, top to bottom, in one session on a new server.
use strict;
use warnings;

use File::Basename qw(basename);
use IPC::Run;
use Morphreg::Test qw(start_node);
use Morphreg::Wait qw(patience);
use Test::More;

my %examples;
for my $page ('README.md', glob 'docs/*.md')
{
	IPC::Run::run([ 'scripts/lib/sql-blocks', $page ], '>', \my $sql)
	  or BAIL_OUT("could not read $page");
	$examples{$page} = $sql if $sql =~ /\S/;
}
ok($examples{'README.md'}, 'the README has examples');

for my $page (sort keys %examples)
{
	my $node = start_node(basename($page, '.md'));
	my ($status, undef, $errors) =
	  $node->psql('postgres', $examples{$page}, on_error_stop => 1, timeout => patience());

	is($status, 0, "the examples in $page run") or diag("$page: $errors");
	$node->stop('immediate');
}

done_testing();
