# pg_dump and pg_restore carry the durable state and the grants to another server.
use strict;
use warnings;

use Morphreg::Sample
  qw(add_sample durable_part_ok memory_is_empty_ok new_database next_id privileges);
use Morphreg::Test qw(start_node);
use PostgreSQL::Test::Utils;
use Test::More;

my ($source, $target) = map { start_node($_) } qw(source target);
my $directory = PostgreSQL::Test::Utils::tempdir();

# The target's counter starts first, and so is behind the source's.
next_id($target);
$_->run('CREATE ROLE app LOGIN; CREATE ROLE dba LOGIN; CREATE ROLE backup LOGIN') for $source, $target;
$source->run(q{SELECT grant_access('app'), grant_access('dba', 'admin')});
my $sample = add_sample($source);

# copy(NAME, DATABASE, ROLE) restores a dump in parallel, and returns a session there.
sub copy
{
	my ($name, $database, $role) = @_;

	$target->run("CREATE DATABASE $name");
	command_ok([ qw(pg_dump -Fd --no-sync -U), $role, '-f', "$directory/$name", $source->connstr($database) ],
		"$role dumps");
	command_ok([ qw(pg_restore --jobs=3 --exit-on-error -d), $target->connstr($name), "$directory/$name" ],
		'the dump restores');
	return $target->session(dbname => $name);
}

subtest 'a parallel restore' => sub {
	my $restored = copy('parallel', 'postgres', 'postgres');

	is_deeply(privileges($restored), privileges($source), 'the grants are the same');
	memory_is_empty_ok($restored, $sample);
	durable_part_ok($target->session(dbname => 'parallel', user => 'app'), $sample);
	isnt($restored->sqlstate('DELETE FROM chain_records'), '00000', 'chains are still append-only');
};

subtest 'pg_dump needs to read the tables, and no access level' => sub {
	command_fails_like(
		[ qw(pg_dump -U dba -f), "$directory/refused.sql", $source->connstr('postgres') ],
		qr/permission denied for table (?:chain_erased|idem_receipts)/,
		'the admin level is not enough');
	$source->run('GRANT pg_read_all_data TO backup');
	my $restored = copy('by_backup', 'postgres', 'backup');
	is_deeply(privileges($restored), privileges($source), 'pg_read_all_data dumps the grants');
	durable_part_ok($restored, $sample);
};

subtest 'a miss before the data arrives is not remembered' => sub {
	my $session = new_database($target, 'early');
	my $dump = "$directory/data.sql";

	is($session->sqlstate(q{SELECT pool_open('pool')}), '42704', 'no pool yet');
	is($session->value(q{SELECT state FROM idem_lookup('done')}), undef, 'and no key');
	system_or_bail(qw(pg_dump --no-sync --data-only -f), $dump, $source->connstr('postgres'));
	$target->safe_psql('early', slurp_file($dump));
	durable_part_ok($session, $sample);
};

subtest 'a restore into another encoding keeps keys and fingerprints' => sub {
	my $begin = q{idem_begin(U&'cl\00E9', U&'corps \00E9', U&'\00E9space')};

	new_database($source, 'latin1', 'TEMPLATE template0 ENCODING LATIN1')
	  ->run("SELECT idem_complete(ticket, to_jsonb(chr(233))) FROM $begin");
	is(copy('utf8', 'latin1', 'postgres')->value("SELECT outcome || ascii(reply #>> '{}') FROM $begin"),
		'replay233', 'the answer replays');
};

done_testing();
