# The offline checker tells valid, broken and unreadable exports apart.
use strict;
use warnings;

use Encode qw(decode encode);
use Morphreg::ChainExport qw(check_export export_chains);
use Morphreg::Test qw(start_node);
use PostgreSQL::Test::Utils;
use Test::More;

my $node = start_node('main');
$node->safe_psql('postgres', slurp_file('test/lib/chain-vectors.sql'));

my $export = export_chains($node, 'postgres');
my ($header, @rows) = split /^/m, $export;
my $hash = 'bb705317d80f6e7836b40bf12d7f6f7504da2456c5fa4c66edf30d4d5621f1a8';
my $valid = qq{0 event "agent-a" "-": valid up to 3:$hash\n};
my $time = '2026-01-01T00:00:02.123456Z';

sub edited
{
	my ($old, $new) = @_;

	index($export, $old) >= 0 or BAIL_OUT("the export has no $old");
	return $export =~ s/\Q$old\E/$new/gr;
}

my %saved_as = (
	'exported' => $export,
	'CRLF' => edited("\n", "\r\n"),
	'a byte-order mark' => "\xef\xbb\xbf$export",
	'UTF-16' => encode('UTF-16', decode('UTF-8', $export)),
	'no final newline' => $export =~ s/\n\z//r,
	'a title and blank lines' => "Audit, January\n\n$export,,,\n\n",
	'semicolons' => $export =~ s/,(?![ ])/;/gr,
	'the last column first' => $export =~ s/^(.*),(\w+)$/$2,$1/gmr,
	'an extra column' => edited("\n", ",note\n"),
	'rows in reverse' => join(q{}, $header, reverse @rows),
	'an eastern zone' => edited($time, '2026-01-01 05:45:02.123456+05:45'),
	'a western zone' => edited($time, '2025-12-31 16:00:02.123456-08'),
	'short fractions' => edited('.500000Z', '.5+00'),
	'seq as a float' => edited(',3,', ',3.0,'),
	'bytea hashes' => $export =~ s/,(?=[0-9a-f]{64})/,\\x/gr,);
is(check_export($saved_as{$_}), $valid, "valid: $_") for sort keys %saved_as;

my %broken = (
	'edited content' => [ edited('first', 'First'), '1: hash_mismatch' ],
	'an edited time' => [ edited('.123456', '.123457'), '3: hash_mismatch' ],
	'an empty thread for none' => [ edited(',1,,', ',1,"""""",'), '1: hash_mismatch' ],
	'an edited thread_key' => [ edited('"-"', '"t:x"'), '1: hash_mismatch' ],
	'an edited link' => [ edited(',0000', ',1000'), '1: link_mismatch' ],
	'a seq of zero' => [ edited(',3,', ',0,'), '0: link_mismatch' ],
	'a removed record' => [ edited($rows[1], q{}), '2: missing' ],
	'a fork' => [ $export . $rows[2] =~ s/bb70/bb71/r, '3: link_mismatch' ],
	'a cut-off tail' => [ edited($rows[2], q{}), '3: checkpoint_mismatch', "3:$hash" ],
	'no records left' => [ $header, '3: checkpoint_mismatch', "3:$hash" ],
	'another history' => [ $export, '2: checkpoint_mismatch', "2:$hash" ],);
for my $name (sort keys %broken)
{
	my ($bytes, $fault, @checkpoint) = @{ $broken{$name} };

	like(
		check_export($bytes, map { "--checkpoint=$_" } @checkpoint),
		qr/\A1 .*: broken at seq $fault\n\z/,
		"broken: $name");
}

my %unreadable = (
	'an empty file' => [ q{}, 'no header' ],
	'no header' => [ join(q{}, @rows), 'line 1: a record comes before any header' ],
	'a missing column' => [ edited('created_at', 'at'), 'one column named created_at' ],
	'a cut in a hash' => [ substr($export, 0, -10), 'line 4: hash is' ],
	'a cut in a row' => [ substr($export, 0, -100), 'line 4: 8 columns, not 9' ],
	'a row twice' => [ $export . $rows[0], 'line 5: repeats line 2' ],
	'no time zone' => [ edited('Z,', q{,}), 'line 2: created_at is' ],
	'rounded times' => [ edited('.123456', '.123'), 'line 4: created_at has lost' ],
	'a rounded seq' => [ edited(',3,', ',3E+00,'), 'line 4: seq is' ],
	'LATIN1' => [ edited('é', "\xe9"), 'not UTF-8' ],
	'twice-encoded text' => [ encode('UTF-8', decode('cp1252', $export)), 'line 3: .*re-encoded' ],
	'decomposed accents' => [ edited('é', "e\xcc\x81"), 'line 3: .*re-encoded' ],
	'a lone surrogate' => [ edited('first', '\ud800'), 'line 2: content is' ],
	'tampering, then garbage' => [ edited('first', 'First') . "garbage\n", 'line 5' ],
	'the bare table' => [
		$node->safe_psql('postgres', 'COPY morphreg.chain_records TO STDOUT (FORMAT csv, HEADER)'),
		'line 2: .*to_json'
	],);
for my $name (sort keys %unreadable)
{
	my ($bytes, $cause) = @{ $unreadable{$name} };

	like(check_export($bytes), qr/\A2 cannot check -: .*$cause.*\n\z/, "unreadable: $name");
}

is(check_export($header), "0 empty export: no records\n", 'an empty chain is valid');
is(check_export($export, "--checkpoint=3:$hash"), $valid, 'a checkpoint that holds');
like(check_export($export, '--checkpoint=3:abc'), qr/\A2 .*SEQ:HASH/s, 'a mistyped checkpoint');
command_checks_all([qw(python3 scripts/check_chain.py absent.csv)],
	2, [qr/\A\z/], [qr/No such file/], 'a file that does not exist');

$node->run(q{SELECT chain_append('memory', 'b', repeat(E'\\\\.\r\n,"', 50000), t)
    FROM unnest(ARRAY[NULL, '', 'NULL']) AS t});
$export = export_chains($node, 'postgres');
like(check_export(edited("\n", "\r\n")), qr/\A0 (.*valid.*\n){4}\z/,
	'four chains, with long content full of line breaks');
like(check_export(edited('first', 'First')), qr/\A1 event.*broken.*\n(.*valid.*\n){3}\z/,
	'one broken chain among valid ones');
like(check_export($export, "--checkpoint=3:$hash"), qr/\A2 .*the file has 4/,
	'a checkpoint is not guessed to belong to one of them');

done_testing();
