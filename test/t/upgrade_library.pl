# The last release's own pg_regress and pgTAP files pass on its SQL and today's library.
use strict;
use warnings;

use File::Basename qw(basename);
use IPC::Run;
use Morphreg::Node;
use PostgreSQL::Test::Utils;
use TAP::Parser;
use Test::More;

my $source = $ENV{MORPHREG_RELEASE_SOURCE} or plan skip_all => 'run by make test-release';
my ($version) = slurp_file("$source/morphreg.control") =~ /^default_version = '(.*)'/m;

my $ended = '> DETAIL:  The ticket has ended. Most likely it was given back, evicted or rolled back,'
  . ' or its connection or transaction is over.';

# Results that have been corrected since, as 'FILE: WHAT' => 'the reason'. WHAT is the
# description of a pgTAP assertion, or a line that pg_regress's diff removes or adds.
my %excused = (
	'sql/idem.sql: > DETAIL:  The key was already answered with this ticket.' => 'MR001 now says why',
	"sql/directory.sql: $ended" => 'likewise',
	"sql/pool.sql: $ended" => 'likewise',
	q{sql/chain.sql: < HINT:  Use one of 'event', 'memory'.} => 'there are named chains now',
	q{sql/chain.sql: > HINT:  Use 'event', 'memory', or a name with a dot in it.} => 'likewise',
	'test/pgtap/ring_resolve.sql: a reference is measured in characters' => 'two Han characters are now enough',
	'test/pgtap/ring_resolve.sql: so is a name' => 'likewise');

my $node = Morphreg::Node->new('main');
$node->init;
$node->start;

my %failed;

sub new_database
{
	$node->run($_) for 'DROP DATABASE IF EXISTS old WITH (FORCE)', 'CREATE DATABASE old';
	$node->safe_psql('old', "CREATE EXTENSION morphreg VERSION '$version'; @_");
	return;
}

sub failures_ok
{
	my ($file, @failures) = @_;

	$failed{"$file: $_"} = 1 for @failures;
	return is(join("\n", grep { !$excused{"$file: $_"} } @failures), q{}, "$file passes");
}

my @regress = map { basename($_, '.sql') } glob "$source/sql/*.sql";
my @pgtap = map { basename($_) } glob "$source/test/pgtap/*.sql";
ok(@regress && @pgtap, "$version has tests of both kinds");

my $output = PostgreSQL::Test::Utils::tempdir();
new_database();
run_log(
	[
		$ENV{PG_REGRESS}, '--use-existing', '--bindir=', '--dbname=old', '--encoding=UTF8',
		'--host=' . $node->host, '--port=' . $node->port,
		"--inputdir=$source", "--outputdir=$output", @regress
	]);
for my $name (@regress)
{
	my @files = ("$source/expected/$name.out", "$output/results/$name.out");

	IPC::Run::run([ 'diff', @files ], '&>', \my $diff);
	failures_ok("sql/$name.sql", grep { !/^(?:\d|---$)/ } split /\n/, $diff);
}

for my $name (@pgtap)
{
	new_database('CREATE EXTENSION pgtap; ALTER DATABASE old SET search_path = public, morphreg');

	my @psql = (qw(psql -XAtq --set=ON_ERROR_STOP=1), "--file=$source/test/pgtap/$name");
	my $parser = TAP::Parser->new({ exec => [ @psql, $node->connstr('old') ] });
	my @failures;
	while (my $line = $parser->next)
	{
		note $line->as_string if !$line->is_ok || $line->is_comment;
		push @failures, $line->description =~ s/^- //r || $line->as_string if $line->is_test && !$line->is_ok;
	}
	push @failures, 'it did not run to its end' if $parser->exit || !$parser->is_good_plan;
	failures_ok("test/pgtap/$name", @failures);
}

is(join("\n", grep { !$failed{$_} } sort keys %excused), q{}, 'nothing is excused without need');

done_testing();
