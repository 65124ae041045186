# What makes ids and rings go: capacity, the number of rings, memory and age.
use strict;
use warnings;

use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

my $node = start_node('main', 'morphreg.ring_memory' => '256kB');
$node->run(slurp_file('test/lib/ring.sql'));

# admit(ACTOR, ID, ...) commits each touch.
sub admit
{
	my ($actor, @ids) = @_;

	$node->run(q{SELECT ring_admit('app', $1, $2::text)}, $actor, $_) for @ids;
	return;
}

sub ring   { my ($actor) = @_; return $node->value('SELECT ring($1)', $actor) }
sub actors { return "@{ $node->column('SELECT actor FROM rings ORDER BY touched_at') }" }

sub start_over
{
	my (%settings) = @_;

	$node->reconfigure(
		'morphreg.ring_capacity' => 64,
		'morphreg.ring_max_actors' => 4096,
		'morphreg.ring_ttl' => '30min',
		%settings);
	$node->run('SELECT reset()');
	return;
}

$node->run(
	q{SELECT ring_admit('app', 'ann', 1), ring_admit('app', 'bob', 1), ring_admit('app', 'ann', 2),
             ring_forget('app', 'ann', 2)});
$node->reconfigure('morphreg.ring_max_actors' => 2);
admit('cat', 1);
is(actors(), 'bob cat', 'a touch that was forgotten does not keep its ring from eviction');
start_over();

subtest 'ring_capacity' => sub {
	admit('ann', 1 .. 5);
	$node->reconfigure('morphreg.ring_capacity' => 3);
	is($node->value('SELECT entries FROM rings'), 3, 'a lower capacity shows in the view');
	is(ring('ann'), '5 4 3', 'and keeps the most recent');
	admit('ann', 3, 6);
	is(ring('ann'), '6 3 5', 'the oldest goes first');
	$node->reconfigure('morphreg.ring_capacity' => 1);
	admit('ann', 7, 7);
	is(ring('ann'), '7', 'a ring of one holds the last');
};

subtest 'ring_max_actors' => sub {
	start_over('morphreg.ring_max_actors' => 20);
	my $evicted = $node->metric('ring', 'evicted');

	admit($_, 1) for 1 .. 20, 1;
	ring(2);
	$node->run(q{SELECT ring_resolve('app', '3', '1'), ring_forget('app', '4', 'absent')});
	$node->run(q{BEGIN; SELECT ring_admit('app', '5', 1), ring_admit('app', 'undone', 1); ROLLBACK});
	is(actors(), "@{[ 2 .. 20, 1 ]}", 'at the limit, no ring has gone yet');
	admit($_, 1) for 21 .. 30;
	is(actors(), "@{[ 12 .. 20, 1, 21 .. 30 ]}", 'the least recently admitted-to go, read or not');
	is($node->metric('ring', 'evicted') - $evicted, 10, 'stats count them');

	$node->reconfigure('morphreg.ring_max_actors' => 1);
	admit(12, 2);
	is(actors() . ': ' . ring(12), '12: 2 1', 'a lower limit spares the ring being admitted to');

	$node->run('CREATE DATABASE other');
	$node->session(dbname => 'other')->run('CREATE EXTENSION morphreg')
	  ->run(q{SELECT ring_admit('app', 'ann', 1)})->run('DROP EXTENSION morphreg');
	is(actors(), q{}, 'the limit is for the cluster');
};

subtest 'ring_memory' => sub {
	my $admit = q{SELECT bool_and(ring_admit('app', $1, n, repeat('n', 1000))) FROM generate_series(1, $2) AS n};

	start_over('morphreg.ring_capacity' => 1000);
	is((grep { $node->value($admit, $_, 20) } 1 .. 40), 40, 'admission succeeds in full memory');
	my ($oldest) = split q{ }, actors();
	cmp_ok($oldest, '>', 1, 'by evicting rings');
	is(actors(), "@{[ $oldest .. 40 ]}", 'the least recent first');
	is($node->value('SELECT min(entries) FROM rings'), 20, 'each as a whole');

	ok($node->value($admit, 'greedy', 1000), 'one ring may ask for more than there is');
	my $ids = $node->column(q{SELECT id FROM ring_snapshot('app', 'greedy')});
	cmp_ok(scalar @{$ids}, '>', 100, 'it is not evicted');
	is_deeply($ids, [ reverse 1001 - @{$ids} .. 1000 ], 'but loses its oldest ids');
	$node->run(q{SELECT ring_clear('app', 'greedy')});
	is($node->metric('ring', 'memory_used'), 0, 'no memory is lost');
};

subtest 'ring_ttl' => sub {
	my $sleep_past = q{SELECT pg_sleep_until(max(touched_at) + $1::interval + '2ms') FROM rings};

	# Reading stats or the view would free them too. So the ttl is raised before
	# looking, which would bring back any ring that the readers had left.
	start_over();
	admit($_, 1) for 1 .. 100;
	$node->run($sleep_past, '0');
	$node->reconfigure('morphreg.ring_ttl' => '1ms');
	$node->run(q{SELECT count(ring_snapshot) FROM generate_series(1, 1000) AS n,
                 ring_snapshot('app', left('reader', n + 6))});
	$node->reconfigure('morphreg.ring_ttl' => '30min');
	is($node->metric('ring', 'memory_used'), 0, 'readers of another ring free the expired ones');

	start_over('morphreg.ring_ttl' => '1ms');
	my $expired = $node->metric('ring', 'expired');
	my @readers = (
		q{count(*) FROM ring_snapshot('app', 'ann')}, q{count(*) FROM ring_resolve('app', 'ann', '1')},
		q{ring_forget('app', 'ann', 1)}, q{ring_clear('app', 'ann')}, q{count(*) FROM rings},
		q{value FROM stats WHERE (primitive, metric) = ('ring', 'entries')}, q{reset('ring')});
	for my $reader (@readers)
	{
		admit('ann', 1);
		is($node->run('SELECT pg_sleep(0.002)')->value("SELECT $reader"), 0, "expired for $reader");
	}
	is($node->metric('ring', 'expired') - $expired, scalar @readers, 'stats count them');

	# On a slow machine both ids may expire before the look: then try a longer ttl.
	my $ttl = 0.2;
	my $survivors = wait_until(
		'one id is seen to outlive the other',
		sub {
			$ttl *= 2;
			start_over('morphreg.ring_ttl' => "${ttl}s");
			$node->run(q{SELECT ring_admit('app', 'ann', 1), ring_admit('app', 'ann', 2, 'name')});
			$node->run('SELECT pg_sleep($1)', $ttl / 2);
			admit('ann', 1);
			ring('ann');
			$node->run('SELECT pg_sleep($1)', $ttl / 2 + 0.002);
			return ring('ann');
		});
	is($survivors, '1', 'each id has its own age, which a touch renews and a read does not');
	admit('ann', 2);
	like(ring('ann'), qr/^(2( 1)?)?$/, 'an expired name does not come back');
};

subtest 'repeats in one transaction are not mistaken for a full memory' => sub {
	start_over('morphreg.ring_capacity' => 400);
	admit('cy', 7);
	$node->run(<<'SQL');
SELECT ring_admit('app', 'ann', 1);
SELECT ring_admit('app', 'bob', 1, repeat('x', 1000)) FROM generate_series(1, 700);
SELECT ring_admit('app', 'cy', 8);
SQL
	is(ring('ann'), '1', 'an earlier touch is kept');
	is(ring('cy'), '8 7', 'and a later one adds to its ring');
};

subtest 'failures elsewhere' => sub {
	start_over('morphreg.ring_capacity' => 8, 'morphreg.ring_max_actors' => 16);
	$node->run(<<'SQL');
CREATE PROCEDURE admit_for_ever() LANGUAGE plpgsql AS $$
BEGIN
    LOOP
        PERFORM ring_admit('app', (random() * 40)::int::text, n, 'name') FROM generate_series(1, 30) AS n;
        COMMIT;
    END LOOP;
END $$;
SQL
	my @writers = map { $node->session->start('CALL admit_for_ever()') } 1 .. 4;
	my $admitted = $node->metric('ring', 'admitted');

	wait_until('they are busy', sub { $node->metric('ring', 'admitted') > $admitted + 20_000 });
	$_->terminate for @writers[ 0, 1 ];
	is($_->cancel->collect_sqlstate, '57014', 'a writer runs until cancelled') for @writers[ 2, 3 ];
	admit($_, 1 .. 9) for 'a' .. 'p';
	is(actors(), "@{[ 'a' .. 'p' ]}", 'admission and eviction still work');
	is($node->metric('ring', 'entries'), 16 * 8, 'and the count is right');
};

done_testing();
