# Memory follows what others write to idem_receipts and pools.
use strict;
use warnings;

use Morphreg::Idem qw(answer complete outcome reserve state_of);
use Morphreg::Install qw(faults recipe);
use Morphreg::Pool qw(queue_up take woken);
use Morphreg::Sample qw(add_sample memory_part);
use Morphreg::Test qw(start_node);
use Test::More;

my $node = start_node('main', max_prepared_transactions => 1, 'morphreg.idem_memory' => '64kB');
my $editor = $node->session;
my $file = PostgreSQL::Test::Utils::tempdir() . '/rows';

# What calls say of the key "k" and the pool "p".
sub seen
{
	my ($who) = @_;
	my $reply = $who->value(q{SELECT reply FROM idem_lookup('k')}) // 'none';
	my $pool = $who->value(q{SELECT pg_temp.size_of('p')}) // 'none';

	return "$reply $pool";
}

$_->run(
	q{CREATE FUNCTION pg_temp.size_of(identity text) RETURNS bigint LANGUAGE plpgsql AS $$
      BEGIN RETURN (SELECT pool FROM pool_capacity(identity));
      EXCEPTION WHEN undefined_object THEN RETURN NULL; END $$}) for $node, $editor;

# Leaves both in memory.
sub set_up
{
	$node->run(q{SELECT idem_forget('k'), pool_define('p', 1)});
	answer($node, 'k', '1');
	return;
}

# One of the edits moves this column to the end, so it starts there.
$node->run('ALTER TABLE idem_receipts DROP reply, ADD reply jsonb');
set_up();
$node->run(
	qq{CREATE TABLE other_receipts AS TABLE idem_receipts; UPDATE other_receipts SET reply = '2';
       CREATE TABLE other_pools AS TABLE pools; UPDATE other_pools SET pool = 2;
       CREATE VIEW receipt_view AS TABLE idem_receipts; CREATE VIEW pool_view AS TABLE pools;
       COPY other_receipts TO '$file.receipts'; COPY other_pools TO '$file.pools'});

my @edits = (
	[ 'DELETE FROM idem_receipts; DELETE FROM pools', 'none none' ],
	[ 'TRUNCATE idem_receipts, pools', 'none none' ],
	[ q{UPDATE idem_receipts SET reply = '2'; UPDATE pools SET pool = 2}, '2 2' ],
	[ q{UPDATE receipt_view SET reply = '2'; UPDATE pool_view SET pool = 2}, '2 2' ],
	[ 'WITH a AS (DELETE FROM idem_receipts), b AS (DELETE FROM pools) SELECT', 'none none' ],
	[ q{INSERT INTO idem_receipts TABLE other_receipts ON CONFLICT (key_hash) DO UPDATE SET reply = '2';
        INSERT INTO pools TABLE other_pools ON CONFLICT (identity) DO UPDATE SET pool = 2}, '2 2' ],
	[ 'MERGE INTO idem_receipts USING other_pools ON true WHEN MATCHED THEN DELETE;
       MERGE INTO pools USING other_pools ON true WHEN MATCHED THEN DELETE', 'none none' ],
	[ q{ALTER TABLE idem_receipts ALTER reply TYPE jsonb USING '2'; ALTER TABLE pools ALTER pool TYPE bigint USING 2},
		'2 2' ],
	[ 'ALTER TABLE idem_receipts DROP reply, ADD reply jsonb', 'none 1' ]);
my %modes = (
	'plainly' => 'SELECT',
	'in the replica role' => 'SET LOCAL session_replication_role = replica',
	'with triggers disabled' => 'SELECT');

for my $mode (sort keys %modes)
{
	my $switch = $mode =~ /disabled/ ? 'DISABLE' : 'ENABLE';

	$node->run("ALTER TABLE $_ $switch TRIGGER ALL") for qw(idem_receipts pools);
	for my $edit (@edits)
	{
		my ($sql, $after) = @{$edit};
		my $name = ($sql =~ s/;.*//sr) . ", $mode";

		$sql = "DROP VIEW receipt_view, pool_view; $sql;
                CREATE VIEW receipt_view AS TABLE idem_receipts; CREATE VIEW pool_view AS TABLE pools"
		  if $sql =~ /^ALTER/;
		set_up();
		$editor->run("BEGIN; $modes{$mode}; $sql");
		is(seen($editor), $after, "$name: the editor sees it");
		is(seen($node), '1 1', 'others do not yet') if $sql !~ /TRUNCATE|ALTER/;
		seen($editor);
		$editor->run('ROLLBACK');
		is(seen($node), '1 1', 'a rollback undoes it');
		$editor->run("BEGIN; $modes{$mode}; SAVEPOINT s; $sql");
		seen($editor);
		is(seen($editor->run('ROLLBACK TO s')), '1 1', 'and so does one to a savepoint');
		$editor->run("$sql; COMMIT");
		is(seen($node), $after, 'a commit shows it to all');
	}
}

for my $load ('INSERT INTO idem_receipts TABLE other_receipts; INSERT INTO pools TABLE other_pools',
	"COPY idem_receipts FROM '$file.receipts'; COPY pools FROM '$file.pools'")
{
	# The ticket keeps the pool's record in memory.
	set_up();
	my $holder = $node->session;
	take($holder);
	$node->run('TRUNCATE idem_receipts, pools');
	answer($node, 'k', '3', durable => 0);
	is(seen($node), '3 none', 'memory knows of no row');
	$editor->run($load);
	is(seen($node), '2 2', 'until ' . $load =~ s/ .*//r);
	$holder->disconnect;
}

subtest 'in the same transaction as calls' => sub {
	set_up();
	$editor->run('BEGIN; DELETE FROM idem_receipts');
	answer($editor, 'k', '2');
	$editor->run('ROLLBACK');
	is(outcome($node, 'k'), 'replay 1', 'a key that was deleted and run again comes back with a rollback');

	$editor->run('BEGIN; TRUNCATE idem_receipts, pools');
	answer($editor, 'k', '2');
	$editor->run(q{SELECT pool_define('p', 2); COMMIT});
	is(seen($node), '2 2', 'calls after an edit count');

	$editor->run(q{BEGIN; SELECT pool_define('p', 3); UPDATE pools SET pool = 4; COMMIT});
	is(seen($node), '2 4', 'so does an edit after pool_define');

	$editor->run('BEGIN');
	answer($editor, 'late', '5');
	$editor->run('TRUNCATE idem_receipts; COMMIT');
	is($node->value(q{SELECT string_agg(key, ' ') FROM idem_receipts}), 'late', 'a receipt is written after any edit');
	is(outcome($node, 'late'), 'replay 5', 'and memory agrees');

	is($editor->sqlstate(q{BEGIN; DELETE FROM pools; PREPARE TRANSACTION 'edit'}), '0A000',
		'an edit cannot be prepared');
};

subtest 'a key that another transaction is changing' => sub {
	my $ticket = reserve($node, 'contested');

	complete($editor->run('BEGIN'), $ticket, '1');
	$node->run('TRUNCATE idem_receipts');
	$editor->run('COMMIT')->run('SELECT reset()');
	is(outcome($node, 'contested'), 'replay 1', 'gets its receipt all the same');

	$ticket = reserve($node, 'removed');
	$editor->run('DELETE FROM idem_receipts');
	is(complete($node, $ticket, '1'), 'MR001', 'but a ticket ends with its row');
	is($node->value('SELECT count(*) FROM idem_keys'), 0, 'and idem_keys lists neither');

	reserve($editor->run('BEGIN'), 'k');
	$node->run('INSERT INTO idem_receipts TABLE other_receipts');
	is($editor->sqlstate('COMMIT'), '23505', 'a row that arrives for a new key fails its commit');
	is(outcome($node, 'k'), 'replay 2', 'and stands');
};

subtest 'an edit of other rows costs no key that is only in memory' => sub {
	my $roll_back = sub { reserve($editor->run('BEGIN'), @_); $editor->run('ROLLBACK') };
	my $stale = reserve($node, 'taken over', lease => '1ms');

	answer($node, 'volatile', '1', durable => 0);
	$roll_back->('rolled back');
	answer($node, 'reused', '1');
	$node->run(q{UPDATE idem_receipts SET expires_at = now() WHERE key = 'reused'});
	$roll_back->('reused');
	$node->wait_for(q{SELECT state = 'abandoned' FROM idem_lookup('taken over')});
	$roll_back->('taken over', retry => 1);

	$node->run('DELETE FROM idem_receipts WHERE false');
	is(state_of($node, 'volatile'), 'done', 'one that is not durable');
	is(state_of($node, 'rolled back'), 'abandoned', 'an attempt that rolled back');
	is(state_of($node, 'reused'), 'abandoned', 'the same over an expired receipt');
	is(complete($node, $stale, '1'), 'MR001', 'a takeover that rolled back');
	$node->run(q{DELETE FROM idem_receipts WHERE key = 'taken over'});
	is(state_of($node, 'taken over'), 'unknown', 'which does go with the row before it');
};

subtest 'an edit of a pool holds for its editor alone, until it commits' => sub {
	my $size = q{SELECT pool FROM pool_capacity('own')};

	$node->run(q{SELECT pool_define('own', 1); SELECT pool_close(ticket) FROM pool_open('own')});
	for my $edit ('UPDATE pools SET pool = 10', 'DELETE FROM pools', 'TRUNCATE pools')
	{
		$editor->run("BEGIN; $edit")->sqlstate($size);
		$editor->run('ROLLBACK');
		is($node->value(q{SELECT idle FROM pool_capacity('own')}), 1, "$edit, rolled back, costs no slot");
	}
	for my $state ('in memory', 'not in memory')
	{
		$node->run('SELECT reset()') if $state eq 'not in memory';
		$editor->run('BEGIN');
		for my $pool (10, 20)
		{
			$editor->run('UPDATE pools SET pool = $1', $pool);
			is($editor->value($size), $pool, "$state: the editor sees $pool");
			is($node->value($size), 1, 'and others do not');
		}
		$editor->run(q{SELECT pool_define('own', 2)});
		is($node->value($size), 1, 'nor after it has redefined the pool');
		$editor->run('ROLLBACK');
	}
	$editor->run(q{BEGIN; UPDATE pools SET pool = 3 WHERE identity = 'own'})->run($size);
	$editor->run(q{UPDATE pools SET pool = 4 WHERE identity = 'own'; COMMIT});
	is($node->value($size), 4, 'its last edit is the one that commits');
};

subtest 'an edit wakes those who wait' => sub {
	my ($holder, $waiter) = ($node->session, $node->session);

	set_up();
	take($holder);
	queue_up($waiter);
	$editor->run('UPDATE pools SET pool = 2');
	is(woken($waiter)->collect_row->{outcome}, 'slot', 'for a pool');

	reserve($node, 'awaited');
	$waiter->start(q{SELECT outcome FROM idem_begin('awaited', wait => '1h')})->wait_until_blocked;
	$editor->run('TRUNCATE idem_receipts');
	is(woken($waiter)->collect_value, 'new', 'for a key');
};

subtest 'a release in full memory is an edit of the row that it saw' => sub {
	my %tickets = map { $_ => reserve($node, $_, lease => '1ms') } qw(released overtaken);
	my $releaser = $node->session;
	my $filled = 0;

	$node->run('SELECT reset()');
	1 while $node->sqlstate('SELECT idem_begin($1, durable => false)', $filled++) eq '00000';
	is($releaser->value('SELECT idem_release($1)', $tickets{released}), 1, 'it needs no room');
	is(state_of($node, 'released'), 'unknown', 'to remove a key');

	$editor->run('BEGIN; LOCK idem_receipts IN SHARE MODE');
	$releaser->start('SELECT idem_release($1)', $tickets{overtaken})->wait_until_blocked('Lock');
	$node->run('SELECT reset()');
	answer($editor, 'overtaken', '1', retry => 1);
	$editor->run('COMMIT');
	is($releaser->collect_value, 0, 'one that is overtaken fails');
	is(outcome($node, 'overtaken'), 'replay 1', 'and spares the answer of its successor');
};

subtest 'the recipe for test suites' => sub {
	my $clean_up = recipe('Cleaning up between tests');

	$node->safe_psql('postgres', $clean_up);
	add_sample($node);
	$node->safe_psql('postgres', $clean_up);
	is(memory_part($node), '0 0 0 0', 'empties memory');
	is($node->value("SELECT count(*) FROM $_"), 0, "and $_") for qw(chain_records idem_receipts pools);
	is(outcome($node, 'done'), 'new', 'so a key is new again');
	is(faults($node), q{}, 'and nothing is weakened');
};

done_testing();
