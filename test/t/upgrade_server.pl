# pg_upgrade from an older major version keeps the durable state and the grants.
use strict;
use warnings;

use Morphreg::Lease qw(attach seat statuses);
use Morphreg::Node;
use Morphreg::Sample qw(add_sample durable_part_ok memory_is_empty_ok new_database privileges);
use PostgreSQL::Test::Utils;
use Test::More;

plan skip_all => 'needs OLD_PG_CONFIG, as in make test-versions' if !$ENV{MORPHREG_OLD_INSTALL};

my $old = Morphreg::Node->new('old', install_path => $ENV{MORPHREG_OLD_INSTALL});
my $new = Morphreg::Node->new('new');
$_->init for $old, $new;

$old->start;
$old->run(q{CREATE EXTENSION morphreg; CREATE ROLE app LOGIN; SELECT morphreg.grant_access('app')});
my ($sample, $grants) = (add_sample($old), privileges($old));
my $holder = new_database($old, 'leased')->run('SET morphreg.durable_leases = on');
$holder->run(q{SELECT pool_define('p', 1)});
my @tickets = (seat($holder, 'p'), attach($holder, 'k', q{state => '{"a": 1}'}));
my $old_version = $old->value('SHOW server_version_num');
$old->stop;

command_ok(
	[
		'env', '--chdir', $new->basedir, 'pg_upgrade', '--no-sync',
		'--old-bindir' => "$ENV{MORPHREG_OLD_INSTALL}/bin",
		'--new-bindir' => "$ENV{MORPHREG_INSTALL}/bin",
		'--old-datadir' => $old->data_dir,
		'--new-datadir' => $new->data_dir,
		'--old-port' => $old->port,
		'--new-port' => $new->port,
		'--socketdir' => $new->host
	],
	'pg_upgrade succeeds with the library preloaded on both sides')
  or diag(map { slurp_file($_) =~ /^(.*error:.*(?:\n.*){0,9})/m }
	glob $new->data_dir . '/pg_upgrade_output.d/*/log/*.log');

$new->start;
cmp_ok($new->value('SHOW server_version_num'), '>', $old_version, 'the server is newer');
is($new->value('SELECT bool_and(ok) FROM check_install()'), 1, 'check_install is content');
is_deeply(privileges($new), $grants, 'the grants are the same');
memory_is_empty_ok($new, $sample);
durable_part_ok($new->session(user => 'app'), $sample);
command_like(
	[ 'pg_dump', $new->connstr('postgres') ],
	qr/^COPY morphreg[.]idem_receipts .*^GRANT .* TO app;$/ms,
	'and later dumps still have the rows and the grants');

$holder = $new->session(dbname => 'leased');
is(seat($holder, 'p'), undef, 'a durable session still has its room');
is(statuses($holder, @tickets), 'held pending', 'durable tickets work');
is($holder->value('SELECT state FROM instances'), '{"a": 1}', 'and an instance has its state');

done_testing();
