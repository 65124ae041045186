# Hashes depend on no setting and no encoding, and survive dump and restore.
use strict;
use warnings;

use Morphreg::ChainExport qw(check_export export_chains);
use Morphreg::Test qw(start_node);
use PostgreSQL::Test::Utils;
use Test::More;

my $node = start_node('main');
my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump.sql';

# Bytes of UTF-8 in every session, whatever the database's encoding.
local $ENV{PGCLIENTENCODING} = 'UTF8';
my $names = q{'memory', 'café', 'fil-é'};
my $append = q{SELECT seq FROM morphreg.chain_append('memory', 'café',
    E'{"b": 1.0,  "a": "é"}\r\n\\\\.\n', 'fil-é')};
my $verify = "SELECT morphreg.chain_verify($names)";
my $head = "SELECT seq || ':' || hash FROM morphreg.chain_head($names)";

my @settings = (
	'-c TimeZone=Asia/Kathmandu -c DateStyle=German -c bytea_output=escape',
	'-c TimeZone=America/St_Johns -c DateStyle=SQL,DMY -c extra_float_digits=-3');

for my $options (@settings)
{
	local $ENV{PGOPTIONS} = $options;
	$node->safe_psql('postgres', $append);
}
is( $node->safe_psql('postgres', "SET client_encoding = LATIN1; $append" =~ s/é/\xe9/gr),
	3, 'a LATIN1 client appends to the same chain');
my $checkpoint = $node->safe_psql('postgres', $head);
my $export = export_chains($node, 'postgres');
like(check_export($export, '--checkpoint', $checkpoint), qr/^0 .*valid up to $checkpoint$/,
	'the offline checker computes the same hashes');

for my $options (@settings)
{
	local $ENV{PGOPTIONS} = $options;
	is($node->safe_psql('postgres', $verify), '(t,3,3,,)', "valid under $options");
	is(export_chains($node, 'postgres'), $export, 'and the export is the same');
}

{
	local $ENV{PGOPTIONS} = $settings[0];
	command_ok([ 'pg_dump', '--file', $dump, $node->connstr('postgres') ], 'pg_dump');
}

for my $encoding (qw(UTF8 LATIN1 SQL_ASCII))
{
	my $database = lc $encoding;

	$node->run("CREATE DATABASE $database TEMPLATE template0 ENCODING '$encoding' LOCALE 'C'");
	$node->safe_psql($database, "\\i $dump");
	is($node->safe_psql($database, "SELECT morphreg.advisory_key($names)"),
		'1342426913530337710', "$encoding: the lock key is the pinned one");
	is($node->safe_psql($database, "$head; $append; $verify"),
		"$checkpoint\n4\n(t,4,4,,)", "$encoding: the restored chain verifies and goes on");
	like(check_export(export_chains($node, $database), '--checkpoint', $checkpoint),
		qr/^0 .*valid up to 4:/, "$encoding: and so says the offline checker");
	is($node->session(dbname => $database)->sqlstate('DELETE FROM chain_records'),
		'42501', "$encoding: it is still append-only");
}

done_testing();
