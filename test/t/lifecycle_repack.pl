# pg_repack loses nothing that is written while it runs, and fails no call.
use strict;
use warnings;

use IPC::Run;
use Morphreg::Install qw(faults);
use Morphreg::Test qw(start_node wait_until);
use Test::More;

my $node = start_node('main');
plan skip_all => 'this server has no pg_repack'
  if !$node->value(q{SELECT count(*) FROM pg_available_extensions WHERE name = 'pg_repack'});

$node->run(
	q{CREATE EXTENSION pg_repack;
      CREATE ROLE app LOGIN;
      SELECT grant_access('app');
      CREATE TABLE orders (n int);
      GRANT INSERT ON orders TO app;
      CREATE FUNCTION place(args jsonb) RETURNS jsonb LANGUAGE sql AS $$
          INSERT INTO orders VALUES (args::int);
          SELECT to_jsonb(seq) FROM chain_append('event', 'orders', args::text) $$});
my $app = $node->session(user => 'app');
my $made = 0;
my $ticket;

# Every kind of write, to every table.
sub work
{
	$made++;
	$app->run(q{SELECT idem_run($1::int::text, 'place', to_jsonb($1::int))}, $made);
	$app->run(q{SELECT idem_complete($1, '1')}, $ticket) if $ticket;
	$ticket = $app->value(q{SELECT ticket FROM idem_begin('outside ' || $1)}, $made);
	$app->run(q{SELECT pool_define('grows', $1::int), pool_define('p' || $1, 1), pool_drop('p' || $1 - 1)}, $made);
	return;
}

work() for 1 .. 5;
for my $table (qw(chain_records idem_receipts pools))
{
	my $gate = $node->session;
	my $output;

	# The index is built on the copy, so this stops pg_repack between the copying and the swap.
	$gate->run(
		qq{CREATE OR REPLACE FUNCTION public.gate(anyelement) RETURNS int IMMUTABLE LANGUAGE plpgsql AS \$\$
           BEGIN
               IF current_setting('application_name') = 'pg_repack' THEN PERFORM pg_advisory_xact_lock_shared(1); END IF;
               RETURN 1;
           END \$\$;
           CREATE INDEX gate ON $table (public.gate(@{[ { chain_records => 'seq', pools => 'pool' }->{$table} // 'key' ]}));
           SELECT pg_advisory_lock(1)});
	my $before = $node->value('SELECT pg_relation_filenode($1)', $table);
	local $ENV{PGAPPNAME} = 'pg_repack';
	my $repack = IPC::Run::start(
		[ 'pg_repack', '--host', $node->host, '--port', $node->port, '--table', "morphreg.$table", 'postgres' ],
		'&>', \$output);

	$node->wait_for(q{SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted});
	work() for 1 .. 10;
	$gate->run('SELECT pg_advisory_unlock(1)');
	wait_until('the table is swapped', sub { work(); $node->value('SELECT pg_relation_filenode($1)', $table) != $before });
	ok($repack->finish, "pg_repack rewrites $table") or diag $output;
	work();
	$gate->run('DROP INDEX gate');
}

$node->restart;
is( $node->value(
		q{SELECT count(*) FROM generate_series(1, $1) AS n, idem_run(n::text, 'place', to_jsonb(n))
          WHERE outcome = 'replay' AND reply::int = n}, $made),
	$made, 'every request replays');
is($node->value('SELECT count(*) FROM orders'), $made, 'and has one order');
is($node->value(q{SELECT count(*) FROM idem_receipts WHERE key LIKE 'outside%' AND state = 'done'}),
	$made - 1, 'answers have replaced their reservations');
is($node->value(q{SELECT seq FROM chain_head('event', 'orders')}), $made, 'the chain is whole');
is($node->value(q{SELECT valid FROM chain_verify('event', 'orders')}), 1, 'and valid');
is_deeply($node->column(q{SELECT identity || ' ' || pool FROM pools ORDER BY 1}),
	[ "grows $made", "p$made 1" ], 'pools are as they were last defined');
is(faults($node), q{}, 'check_install is content');

done_testing();
