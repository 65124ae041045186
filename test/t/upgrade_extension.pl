# Between installing a new library and ALTER EXTENSION UPDATE, and after it. The
# other versions are made up here, from the install script.
use strict;
use warnings;

use Morphreg::Probe qw(by_name calls_of install_probe sqlstates_of);
use Morphreg::Sample qw(add_sample durable_part_ok memory_part privileges);
use Morphreg::Test qw(start_node);
use PostgreSQL::Test::Utils;
use Test::More;

my $node = start_node('main');
my $version = $node->value(q{SELECT extversion FROM pg_extension WHERE extname = 'morphreg'});
my $directory = $node->value(q{SELECT setting || '/extension' FROM pg_config WHERE name = 'SHAREDIR'});
index($directory, $ENV{MORPHREG_SANDBOX}) == 0 or BAIL_OUT("$directory is not the sandbox's");

my $script = slurp_file("$directory/morphreg--$version.sql");
my ($create) = $script =~ /^(CREATE FUNCTION morphreg[.]instance_create\b.*?;)/ms;
my $replace = 'DROP FUNCTION morphreg.instance_create;';
my $version_check = q{SELECT ok, detail FROM check_install() WHERE item = 'version'};

# "older" has one result column less, and "newer" one more.
my %scripts = (
	'older' => $script =~ s/\Q$create\E/$create =~ s{, owner text\)}{)}r/er,
	"older--$version" => "$replace $create REVOKE ALL ON FUNCTION morphreg.instance_create FROM PUBLIC;",
	"$version--next" => 'CREATE VIEW morphreg.added AS SELECT 1;'
	  . $create =~ s/CREATE/CREATE OR REPLACE/r,
	'next--newer' => $replace . $create =~ s/, owner text\)/, owner text, added text)/r);
append_to_file("$directory/morphreg--$_.sql", $scripts{$_}) for keys %scripts;

END
{
	unlink map { "$directory/morphreg--$_.sql" } keys %scripts;
}

$node->run('DROP EXTENSION morphreg; CREATE EXTENSION morphreg VERSION older');
my $session = install_probe($node->session);

subtest 'a new library works under older SQL' => sub {
	my $calls = calls_of($session->run('SELECT probe.set_up()'));

	is_deeply(sqlstates_of($session, $calls), by_name($calls, sub { '00000' }), 'every call works');
	is_deeply(
		[ sort keys %{ $session->row($calls->{instance_create}) } ],
		[qw(created hydration id state ticket version)],
		'with the columns that the SQL declares');

	my $check = $session->row($version_check);
	is($check->{ok}, 0, 'check_install notices');
	like($check->{detail}, qr/\Q$version\E.*older.*ALTER EXTENSION morphreg UPDATE/, 'and says what to do');
};

subtest 'an update keeps the state and the grants' => sub {
	$session->run('SELECT reset(); ALTER EXTENSION morphreg UPDATE');
	is($session->row($version_check)->{ok}, 1, 'check_install is content');

	$session->run(q{CREATE ROLE app LOGIN; SELECT grant_access('app')});
	my ($sample, $grants) = (add_sample($session), privileges($session));
	my $app = $node->session(user => 'app')->run('SELECT instance_count()');

	$session->run('ALTER EXTENSION morphreg UPDATE TO next');
	is_deeply(privileges($session), $grants, 'the grants are the same, and none is on the new view');
	is(memory_part($session), '1 1 1 1', 'memory is kept');
	is($app->value('SELECT pool_close($1)', $sample->{session}), 1, 'and tickets work');
	durable_part_ok($app, $sample);
	command_like(
		[ 'pg_dump', '--schema-only', $node->connstr('postgres') ],
		qr/^GRANT .* morphreg[.]instance_create\(.* TO app;$/m,
		'a later dump has the grants on a replaced function');
};

subtest 'an old library refuses SQL that it cannot serve' => sub {
	$session->run('ALTER EXTENSION morphreg UPDATE TO newer');
	is($session->sqlstate(q{SELECT * FROM instance_create('type')}), '55000', 'with an error');
	is(memory_part($session), '1 1 1 0', 'that leaves nothing behind');
};

done_testing();
