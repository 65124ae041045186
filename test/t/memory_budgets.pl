# What happens when a budget is full.
use strict;
use warnings;

use Morphreg::Sample qw(memory_used);
use Morphreg::Test qw(start_node);
use Test::More;

my $node = start_node('main');

$node->safe_psql('postgres', <<'SQL');
SELECT morphreg.pool_define('pool', 0, unlimited => true);
CREATE FUNCTION name(n bigint) RETURNS text LANGUAGE sql RETURN lpad(n::text, 40, '0');
CREATE FUNCTION value(bytes int) RETURNS jsonb LANGUAGE sql RETURN to_jsonb(repeat('x', bytes - 2));

-- Runs a statement with $1 = 1, 2, ... and returns the first values that found no room.
CREATE FUNCTION fill(statement text, refusals int) RETURNS int[] LANGUAGE plpgsql AS $$
DECLARE
    refused int[];
BEGIN
    FOR n IN 1..100000 LOOP
        BEGIN
            EXECUTE statement USING n;
        EXCEPTION WHEN SQLSTATE '53400' THEN
            refused := refused || n;
            IF cardinality(refused) = refusals THEN
                RETURN refused;
            END IF;
        END;
    END LOOP;
END $$;

CREATE PROCEDURE in_batches(statement text, total int) LANGUAGE plpgsql AS $$
BEGIN
    FOR low IN 1..total BY 1000 LOOP
        EXECUTE format('SELECT count((%s)) FROM generate_series($1, $2) AS n', statement)
        USING low, least(low + 999, total);
        COMMIT;
    END LOOP;
END $$;
SQL

sub repeat_call
{
	my ($statement, $count) = @_;

	return $node->run('CALL in_batches($1, $2)', $statement, $count);
}

sub restart_with
{
	my (%settings) = @_;

	$node->configure(map { ("morphreg.$_" => $settings{$_}) } keys %settings);
	$node->restart;
	return $node->run('SET client_min_messages = error');
}

subtest 'small values do not fragment a budget' => sub {
	my $MB = 1024 * 1024;

	restart_with(directory_memory => '3MB', idem_memory => '3MB');
	repeat_call(q{SELECT idem_complete(ticket, value(20 + n % 300)) FROM idem_begin(name(n), durable => false)},
		12_000);
	cmp_ok($node->metric('idempotency', 'evicted'), '>', 0, 'the keys have filled theirs');

	my $before = $node->metric('idempotency', 'entries');
	$node->run(q{SELECT idem_complete(ticket, value($1)) FROM idem_begin('large', durable => false)}, $MB);
	is($node->value(q{SELECT reply = value($1) FROM idem_lookup('large')}, $MB), 1, 'a 1 MB reply is stored');
	cmp_ok($node->metric('idempotency', 'entries') / $before, '>', 0.6, 'for about a third of the keys');

	my $large = q{SELECT state = value($1) FROM instance_create('large', value($1))};
	$node->run('SELECT fill($1, 1)', q{SELECT instance_create('small', value(20 + $1 % 300))});
	is($node->sqlstate($large, $MB), '53400', 'a full directory refuses a 1 MB state');
	$node->run('SELECT instance_evict(id) FROM instances WHERE id % 5 < 2');
	is($node->value($large, $MB), 1, 'and takes it once two in five have gone, from all over');
};

# Each client goes through the same errors, which are raised close to shared locks.
sub hammer
{
	my ($setting, $statement) = @_;
	my $counts = q{SELECT primitive, metric, value FROM stats
        WHERE metric IN ('entries', 'tickets', 'memory_used') ORDER BY 1, 2};
	my $fill = sub { $node->value('SELECT fill($1, 100)::text', $statement) };
	my $refused = $fill->();
	my $before = $node->rows($counts);
	my $call = $statement =~ s/^SELECT/PERFORM/r =~ s/\$1/n/r;

	$node->run_pgbench([ <<"SQL" ], '--client=8', '--transactions=2');
DO \$\$ DECLARE n int; BEGIN FOREACH n IN ARRAY CAST('$refused' AS int[]) LOOP
    BEGIN
        $call;
        RAISE 'there was room';
    EXCEPTION WHEN SQLSTATE '53400' THEN
        ASSERT strpos(SQLERRM, 'morphreg.$setting') > 0, SQLERRM;
    END;
END LOOP; END \$\$
SQL
	is_deeply($node->rows($counts), $before, "$setting: the refusals leave the counts alone");
	$node->run('SELECT reset()');
	is($fill->(), $refused, 'and just as much fits afterwards');
	$node->run('SELECT reset()');
	return;
}

subtest 'errors from a full store hang nobody and lose nothing' => sub {
	my $instance = q{SELECT instance_acquire('type', name($1), value(500))};
	my $key = q{SELECT idem_begin(name($1), durable => false)};

	restart_with(map { $_ => '64kB' } qw(directory_memory idem_memory pool_memory));
	hammer('directory_memory', $instance);
	hammer('idem_memory', $key);
	hammer('pool_memory', q{SELECT pool_open('pool', name($1))});
	hammer('pool_memory', q{SELECT pool_requeue('pool', name($1), 'run', resume => value(500))});

	$node->reconfigure('morphreg.max_instances' => 10, 'morphreg.idem_max_keys' => 10);
	hammer('max_instances', $instance);
	hammer('idem_max_keys', $key);
	is(memory_used($node), 0, 'no memory is lost');
};

done_testing();
