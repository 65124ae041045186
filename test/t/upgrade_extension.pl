# From the last release, built from its commit, to this checkout. The update runs as it
# is shipped, and again with test/release/rehearsal.sql built into it.
use strict;
use warnings;

use Carp qw(croak);
use File::Basename qw(basename);
use File::Copy qw(copy);
use IPC::Run;
use Morphreg::Node;
use Morphreg::Sample qw(add_sample durable_part_ok memory_part privileges);
use PostgreSQL::Test::Utils;
use Test::More;

my $install = $ENV{MORPHREG_RELEASE_INSTALL} or plan skip_all => 'run by make test-release';
my $work = PostgreSQL::Test::Utils::tempdir();

sub output_of
{
	my (@command) = @_;

	IPC::Run::run(\@command, '>', \my $output) or croak("this failed: @command");
	return $output =~ s/\n\z//r;
}

sub library_of { my ($top) = @_; return output_of("$top/bin/pg_config", '--pkglibdir') . '/morphreg.so' }
sub scripts_of { my ($top) = @_; return output_of("$top/bin/pg_config", '--sharedir') . '/extension' }

# As a package does it: a running server keeps the library that it has loaded.
sub install_file
{
	my ($from, $to) = @_;

	copy($from, "$to.new") and rename "$to.new", $to or croak("could not install $from: $!");
	return;
}

my ($library, $scripts) = (library_of($install), scripts_of($install));
my ($new_library, $new_scripts) = (library_of($ENV{MORPHREG_INSTALL}), scripts_of($ENV{MORPHREG_INSTALL}));
my ($old, $new) = map { slurp_file("$_/morphreg.control") =~ /^default_version = '(.*)'/m } $scripts, $new_scripts;
my $update = 'ALTER EXTENSION morphreg UPDATE';
my $version_check = q{SELECT ok, detail FROM check_install() WHERE item = 'version'};
install_file($library, "$work/old.so");

my $node = Morphreg::Node->new('main', install_path => $install);
$node->init;
$node->start;
$node->run("CREATE ROLE $_ LOGIN")
  for qw(watcher app tenant on_call careful_admin by_hand stranger auditor), '"Odd name"', 'updater SUPERUSER';

sub new_database
{
	my ($name, @statements) = @_;

	$node->run("CREATE DATABASE $name");
	$node->safe_psql($name, join ';', 'SET search_path = public, morphreg', @statements);
	return $node->session(dbname => $name);
}

# What a DBA has done with the extension. Its outcome is the same on any version.
my $set_up = join ';', (map {
		("ALTER DEFAULT PRIVILEGES FOR ROLE postgres, updater GRANT ALL ON $_ TO stranger, PUBLIC")
	} qw(TABLES SEQUENCES FUNCTIONS)), q{
    CREATE EXTENSION morphreg;
    SELECT grant_access('watcher', 'monitor'), grant_access('app'), grant_access('Odd name'),
        grant_access('tenant'), grant_access('on_call', 'admin'), grant_access('careful_admin', 'admin');
    REVOKE SELECT ON chain_records FROM tenant, careful_admin;
    REVOKE EXECUTE ON FUNCTION reset FROM careful_admin;
    GRANT EXECUTE ON FUNCTION chain_append TO by_hand;
    CREATE VIEW my_head AS SELECT * FROM chain_head('event', 'agent');
    CREATE VIEW my_sessions AS SELECT identity, fence FROM pool_sessions_rows();
    CREATE VIEW my_rings AS SELECT actor FROM rings};

sub dumped
{
	my ($server, $database, @options) = @_;

	return grep { !/^(?:--|\\|$)/ } split /\n/, output_of('pg_dump', @options, $server->connstr($database));
}

# A dump for pg_upgrade spells out every member of an extension, of whatever kind, with
# its owner, comment and grants. Take out what depends on OIDs and on the order of grants.
sub catalog_of
{
	my ($database) = @_;
	my $session = $node->session(dbname => $database);
	my @lines = grep { !/binary_upgrade_(?:set|create)_|relfrozenxid|^WHERE oid = '\d/ }
	  dumped($node, $database, qw(--binary-upgrade --schema-only));
	my $is_grant = qr/^(?:GRANT|REVOKE|ALTER DEFAULT PRIVILEGES) /;

	return [
		(grep { !/$is_grant/ } @lines),
		(sort grep { /$is_grant/ } @lines),
		@{ privileges($session) },
		@{  $session->column(
				q{SELECT concat_ws(' ', 'initially', pg_describe_object(classoid, objoid, objsubid), item)
                FROM pg_init_privs, unnest(initprivs) AS item WHERE privtype = 'e'
                UNION ALL SELECT concat_ws(' ', extversion, 'dumps', config::regclass, condition)
                FROM pg_extension, unnest(extconfig, extcondition) AS u (config, condition) ORDER BY 1})
		}
	];
}

sub same_lines_ok
{
	my ($got, $expected, $name) = @_;
	my $directory = PostgreSQL::Test::Utils::tempdir();

	append_to_file("$directory/got", join "\n", @{$got}, q{});
	append_to_file("$directory/expected", join "\n", @{$expected}, q{});
	my $same = IPC::Run::run([ qw(diff -u), "$directory/expected", "$directory/got" ], '&>', \my $diff);
	return ok($same, $name) || diag($diff);
}

sub rows_of
{
	my ($database) = @_;

	return [ sort(dumped($node, $database, '--data-only')) ];
}

sub dump_of
{
	my ($database, $name) = @_;

	output_of(qw(pg_dump -Fc --no-sync -f), "$work/$name", $node->connstr($database));
	return "$work/$name";
}

sub restore
{
	my ($dump, $name, @options) = @_;

	command_ok([ qw(pg_restore --exit-on-error -d), $node->connstr($name), @options, $dump ],
		"$name: the dump restores");
	return $node->session(dbname => $name);
}

sub restore_anew
{
	my ($dump, $name) = @_;

	new_database($name);
	return restore($dump, $name);
}

# A dump names no version, and would create the newest. It accepts an extension that is
# there already, but not its schema.
sub restore_as_old
{
	my ($dump, $name) = @_;

	new_database($name, "CREATE EXTENSION morphreg VERSION '$old'");
	append_to_file("$work/$name.list", output_of(qw(pg_restore --list), $dump) =~ s/^.* SCHEMA - morphreg .*$//mr);
	return restore($dump, $name, "--use-list=$work/$name.list");
}

sub missing_from
{
	my ($list, $wanted) = @_;
	my %has = map { $_ => 1 } @{$list};

	return [ grep { !$has{$_} } @{$wanted} ];
}

# The release fills the databases.
my %samples = map { $_ => add_sample(new_database($_, $set_up)) } qw(shipped rehearsed);
my $old_dump = dump_of('shipped', 'old.dump');
my $old_grants = privileges($node->session(dbname => 'shipped'));
new_database($_, 'CREATE EXTENSION morphreg') for qw(demo odd);

subtest 'the released scripts have not changed' => sub {
	for my $name (map { basename($_) } glob "$scripts/morphreg--*.sql")
	{
		ok(slurp_file("$new_scripts/$name") eq slurp_file("$scripts/$name"), $name);
	}
};

subtest 'the old library refuses the update' => sub {
	install_file($new_library, $library);
	install_file($_, "$scripts/" . basename($_)) for glob "$new_scripts/morphreg*";

	my $session = $node->session(dbname => 'shipped');
	is($session->sqlstate($update), '55000', 'until the server has restarted');
	like($session->error, qr/HINT: .*restart/, 'and says so');
};

$node->restart;

sub update_ok
{
	my ($name) = @_;
	my $session = $node->session(dbname => $name);
	my $app = $node->session(dbname => $name, user => 'app');
	my $ticket = $app->value(q{SELECT ticket FROM pool_open('pool')});

	my $check = $session->row($version_check);
	is($check->{ok}, 0, 'check_install notices the old SQL');
	like($check->{detail}, qr/\Q$new\E.*\Q$old\E.*$update/, 'and says what to do');

	$app->run(q{SELECT ring_admit('ns', 'actor', 'id'), instance_create('type')});
	$node->session(dbname => $name, user => 'updater')->run($update);
	is($session->row($version_check)->{ok}, 1, 'after the update it is content');
	is(memory_part($session), '1 1 0 1', 'memory is kept');
	is($session->value('SELECT concat_ws($1, hash, identity, actor) FROM my_head, my_sessions, my_rings', q{ }),
		"$samples{$name}{head} pool actor", 'the user\'s views work');
	is($app->value('SELECT pool_close($1)', $ticket), 1, 'and so do tickets');
	is_deeply(missing_from(privileges($session), $old_grants), [], 'no grant is lost');

	new_database("${name}_fresh", $set_up);
	my $fresh = catalog_of("${name}_fresh");
	ok((grep { /^CREATE FUNCTION morphreg[.]renew/ } @{$fresh}), 'the comparison sees into the extension');
	same_lines_ok(catalog_of($name), $fresh, 'the objects and rights are those of a fresh install');

	restore_anew(dump_of($name, "$name.dump"), "${name}_restored");
	same_lines_ok(catalog_of("${name}_restored"), $fresh, 'after a dump and restore too');
	same_lines_ok(rows_of("${name}_restored"), rows_of($name), 'with the same rows');

	restore_as_old($old_dump, "${name}_in_steps")->run($update);
	same_lines_ok(catalog_of("${name}_in_steps"), $fresh, "and from a $old dump, restored as $old and updated");

	my $direct = restore_anew($old_dump, "${name}_direct");
	is($direct->row($version_check)->{ok}, 1, "a $old dump by itself gives $new");
	is_deeply(missing_from(privileges($direct), $old_grants), [], 'with the grants that it had');
	is_deeply(missing_from(privileges($session), privileges($direct)), [], 'and none that an update would not give');
	$direct->run(q{SELECT grant_access('on_call', 'admin'), grant_access('app')});
	is_deeply(missing_from(privileges($direct), [ grep { / on_call / } @{ privileges($session) } ]),
		[], 'grant_access completes a level there');

	durable_part_ok($app, $samples{$name});
	durable_part_ok($node->session(dbname => "${name}_restored", user => 'app'), $samples{$name});
	durable_part_ok($node->session(dbname => "${name}_$_", user => 'app'), $samples{shipped}) for qw(in_steps direct);
	return;
}

subtest 'the update as it is shipped' => sub { update_ok('shipped') };

subtest 'the demo runs on an updated database' => sub {
	$node->safe_psql('demo', $update);
	local @ENV{qw(PGHOST PGPORT PGDATABASE)} = ($node->host, $node->port, 'demo');
	command_like([ $ENV{PYTHON}, 'examples/demo/demo.py' ], qr/Each line was checked/, 'to its end');
};

# The Makefile builds the script, in a copy of the sources that has one part more.
sub install_update_with
{
	my ($part) = @_;
	my ($tree, $script) = (PostgreSQL::Test::Utils::tempdir(), "morphreg--$old--$new.sql");

	system_or_bail(qw(cp -R Makefile morphreg.control scripts sql), $tree);
	append_to_file("$tree/sql/updates/$old--$new/zz_rehearsal.sql", $part);
	system_or_bail(qw(make -s -C), $tree, $script);
	install_file("$tree/$script", "$scripts/$script");
	return;
}

subtest 'a part that is wrong about its levels does not install' => sub {
	my $session = $node->session(dbname => 'odd');

	for my $case (
		[ 'CREATE VIEW morphreg.forgotten AS SELECT 1;', qr/no level to: forgotten/ ],
		[ q{INSERT INTO morphreg.update_levels VALUES ('user', '{misspelt}');}, qr/not exist: misspelt/ ],
		[ q{INSERT INTO morphreg.update_levels VALUES ('root', '{renew}');}, qr/violates check/ ])
	{
		install_update_with($case->[0]);
		like($session->sqlstate($update) eq '00000' ? 'it installed' : $session->error, $case->[1], $case->[0]);
	}
};

install_update_with(slurp_file('test/release/rehearsal.sql'));

# Which of the rehearsal's objects were granted to a role; "-" is PUBLIC.
sub gains_of
{
	my ($session, $role) = @_;

	return join q{ }, map { /^rehearsal_(\w+) \Q$role\E [A-Z]+$/ } @{ privileges($session) };
}

subtest 'an update that adds one of everything' => sub {
	update_ok('rehearsed');

	my $session = $node->session(dbname => 'rehearsed');
	my %gains = (
		q{-} => 'pure',
		(map { $_ => q{} } qw(stranger by_hand updater)),
		(map { $_ => 'gauge' } qw(pg_monitor watcher)),
		(map { $_ => 'create gauge' } 'app', 'tenant', '"Odd name"'),
		(map { $_ => 'counter create gauge hashes rings_rows' } qw(on_call careful_admin)));
	is(gains_of($session, $_), $gains{$_}, "$_ gains: $gains{$_}") for sort keys %gains;
	is($node->session(dbname => 'rehearsed', user => $_)->sqlstate('TABLE chain_records'),
		'42501', "what was revoked from $_ stays so")
	  for qw(tenant careful_admin);
	is($node->session(dbname => 'rehearsed', user => 'on_call')->value('SELECT added FROM rings'),
		1, 'a view has its new column');
	is($session->value('SELECT count(*) FROM rehearsal_hashes'), 1, 'rows were migrated');

	my $granted = sub { [ map { /^(\w+) auditor / } @{ privileges($session) } ] };
	$session->run(q{SELECT grant_access('auditor', 'auditor')});
	is_deeply(missing_from($granted->(), [qw(chain_records rehearsal_hashes)]), [], 'auditor has what names it');
	is_deeply([ grep { /^(?:stats|chain_append|reset)$/ } @{ $granted->() } ], [], 'and is not on the ladder');
	$session->run(q{SELECT revoke_access('auditor')});
	is_deeply($granted->(), [], 'revoke_access takes it away');
};

subtest 'roles whose grants are not quite a level' => sub {
	my $session = $node->session(dbname => 'odd')->run(
		q{CREATE ROLE leaver;
        SELECT grant_access('app'), grant_access('tenant'), grant_access('careful_admin', 'admin'),
            grant_access('leaver', 'admin'), revoke_access('pg_monitor');
        GRANT SELECT ON rings, instances, idem_keys TO app, by_hand;
        GRANT EXECUTE ON FUNCTION rings_rows, instances_rows, idem_keys_rows TO app, by_hand;
        GRANT EXECUTE ON FUNCTION reset, idem_forget, pool_evict TO by_hand;
        REVOKE SELECT ON stats FROM tenant;
        REVOKE SELECT ON rings FROM careful_admin;
        REVOKE EXECUTE ON FUNCTION rings_rows FROM careful_admin});

	$node->psql('odd', $update, on_error_die => 1, stderr => \my $warnings);
	is(gains_of($session, 'app'), 'create gauge rings_rows', 'a user who may read the admin views is no admin');
	is(gains_of($session, 'by_hand'), 'rings_rows', 'a role with no level gets only what keeps its view working');
	is($node->session(dbname => 'odd', user => 'by_hand')->sqlstate('TABLE rings'), '00000', 'as it does');
	is(gains_of($session, 'tenant'), 'create gauge', 'a user without stats is a user');
	is(gains_of($session, 'careful_admin'), 'counter create gauge hashes', 'a revoked function has no successor');
	is(gains_of($session, 'pg_monitor'), q{}, 'pg_monitor does not get its level back');
	is_deeply([ $warnings =~ /WARNING: +role (\w+) has only part.*: (.*)/g ],
		[qw(app admin by_hand admin)], 'the update names the roles in doubt');

	$session->run(q{SELECT revoke_access('leaver')});
	is($session->sqlstate('DROP ROLE leaver'), '00000', 'revoke_access still frees a role to be dropped');
	restore_anew(dump_of('odd', 'odd.dump'), 'odd_restored');
	same_lines_ok(catalog_of('odd_restored'), catalog_of('odd'), 'a dump carries all of it');
};

subtest 'pg_upgrade keeps what the update granted' => sub {
	my $next = Morphreg::Node->new('next', install_path => $install);
	my $rights_on = sub {
		my ($server) = @_;
		my @in_dumps = grep { /^(?:GRANT|REVOKE) / } dumped($server, 'rehearsed', '--schema-only');
		return [ @{ privileges($server->session(dbname => 'rehearsed')) }, sort @in_dumps ];
	};
	my $before = $rights_on->($node);

	# Every database costs a dump and a restore.
	$node->run("DROP DATABASE $_ WITH (FORCE)")
	  for @{ $node->column(q{SELECT datname FROM pg_database WHERE datname !~ '^(template.|postgres|rehearsed)$'}) };
	$node->stop;
	$next->init;
	command_ok(
		[
			'env', '--chdir', $next->basedir, 'pg_upgrade', '--no-sync',
			(map { ("--$_-bindir" => "$install/bin") } qw(old new)),
			'--old-datadir' => $node->data_dir,
			'--new-datadir' => $next->data_dir,
			'--old-port' => $node->port,
			'--new-port' => $next->port,
			'--socketdir' => $next->host
		],
		'pg_upgrade succeeds');
	$next->start;
	same_lines_ok($rights_on->($next), $before, 'with the same rights, in later dumps too');
	$next->stop;
};

subtest 'the old library refuses SQL that it cannot serve' => sub {
	install_file("$work/old.so", $library);
	$node->start;

	my $session = $node->session(dbname => 'rehearsed');
	like($session->row($version_check)->{detail}, qr/library is \Q$old\E and the SQL is \Q$new\E/, 'check_install says so');
	is($session->sqlstate(q{SELECT * FROM rehearsal_create('type')}), '55000', 'a call raises an error');
	is($session->value('SELECT instance_count()'), 0, 'that leaves nothing behind');
};

done_testing();
