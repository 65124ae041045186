# Which keys leave a full memory, in what order, and who is told.
use strict;
use warnings;

use Morphreg::Idem qw(answer begin_query complete outcome reserve state_of);
use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;
use Time::HiRes qw(time);

my $node = start_node('main', 'morphreg.idem_max_keys' => 7, 'morphreg.idem_memory' => '256kB');
my $other = $node->session;
my @volatile = (durable => 0);
my @warnings;
local $SIG{__WARN__} = sub { push @warnings, @_ };

sub in_memory
{
	return $node->value(q{SELECT string_agg(key, ' ' ORDER BY key) FROM idem_keys WHERE key !~ '^new'});
}

sub evicted { return $node->metric('idempotency', 'evicted') }

sub empty
{
	$node->run('SELECT reset()');
	@warnings = ();
	return;
}

subtest 'the order' => sub {
	my $new = 0;
	my $push = sub { reserve($node, 'new' . $new++, @volatile); in_memory() };

	reserve($node, 'flying', @volatile);
	answer($node, 'oldest', '1', @volatile);
	reserve($other->run('BEGIN'), 'undone');
	$other->run('ROLLBACK');
	answer($node, 'youngest', '1', @volatile);
	answer($node, 'receipted', '1');
	reserve($node, 'reserved');
	answer($node, 'expired', '1', @volatile, ttl => '1ms');
	$node->run('SELECT pg_sleep(0.002)');

	is($push->(), 'flying oldest receipted reserved undone youngest', 'an expired key goes first');
	$push->();
	is($push->(), 'flying oldest undone youngest', 'then keys with receipts, even in flight');
	is(evicted() . "@warnings", '0', 'all silently');

	is($push->(), 'flying undone youngest', 'then the oldest that is in memory alone');
	is(evicted(), 1, 'which is counted');
	like($node->value('SELECT idem_status()'), qr/^idem[(]keys=7 .* evicted=1 /, 'in the status too');
	like("@warnings", qr/^WARNING: .* 1 .*morphreg[.]idem_max_keys/s, 'and warned of at once');
	unlike("@warnings", qr/oldest/, 'the client is not told whose key it was');
	like(slurp_file($node->logfile), qr/key "oldest"/, 'the server log is');
	is(state_of($node, 'oldest'), 'unknown', 'that key is forgotten');

	is($push->(), 'flying youngest', 'a rolled-back attempt is such a key');
	is($push->(), 'flying', 'and the last of them goes');
	is($other->sqlstate(begin_query('refused', durable => $_)), '53400', 'a key in flight never does')
	  for 0, 1;
	like($other->error, qr/morphreg[.]idem_max_keys/, 'the error names the setting');
	is(state_of($node, 'refused') . evicted(), 'unknown3', 'and changes nothing');
	is(outcome($node, 'receipted'), 'replay 1', 'a receipt replays even with no room for it');
	is(outcome($node, 'reserved'), 'busy', 'and a reservation holds');
};

subtest 'a lapsed lease counts from its end, though nobody has looked' => sub {
	empty();
	reserve($node, 'lapsed', @volatile, lease => '1ms');
	$node->run('SELECT pg_sleep(0.002)');
	answer($node, 'younger', '1', @volatile);
	reserve($node, "new$_", @volatile) for 1 .. 6;
	is(in_memory(), 'younger', 'so it goes before a later answer');
};

subtest 'keys that a transaction is changing are skipped' => sub {
	empty();
	my @tickets = map { reserve($node, "changing $_") } 1 .. 7;

	$other->run('BEGIN');
	complete($other, $_, '1') for @tickets;
	is($node->sqlstate(begin_query('one more')), '53400', 'though they have receipts');
	$other->run('COMMIT');
	is(outcome($node, 'one more'), 'new', 'until it commits');
};

subtest 'warnings come at most once a second' => sub {
	my ($round, $started, $before) = (0, time, evicted());

	empty();
	wait_until(
		'two warnings have come',
		sub { answer($node, 'flood ' . $round++, '1', @volatile); @warnings >= 2 });
	cmp_ok(time - $started, '>=', 1, 'two take a second');
	is(evicted() - $before, $round - 7, 'every eviction is counted');
	like($warnings[1], qr/\b${\ evicted()}\b/, 'and the latest warning has the count');
};

subtest 'the memory budget evicts as the count does' => sub {
	my $large = '"' . 'x' x 60_000 . '"';
	my $before = evicted();

	empty();
	$node->reconfigure('morphreg.idem_max_keys' => 1000);
	answer($node, 'volatile', '1', @volatile);
	answer($node, "large $_", $large) for 1 .. 10;
	cmp_ok($node->metric('idempotency', 'entries'), '<', 6, 'large replies push each other out');
	is(scalar(grep { outcome($node, "large $_") eq "replay $large" } 1 .. 10), 10, 'yet all replay');

	my $ticket = reserve($node, 'huge', @volatile);
	is(complete($other, $ticket, '"' . 'x' x 500_000 . '"'), '53400', 'one beyond the budget is refused');
	like($other->error, qr/morphreg[.]idem_memory/, 'naming the setting');
	is(outcome($node, 'huge', retry => 1), 'busy', 'its key is not freed');
	is(outcome($node, 'volatile'), 'replay 1', 'nor is any other');
	is(evicted() - $before, 0, 'so nothing was lost');

	empty();
	is($node->metric('idempotency', 'memory_used'), 0, 'and nothing has leaked');
};

subtest 'no key is evicted in vain' => sub {
	my $before = evicted();
	my $ticket = reserve($node, 'target', @volatile);

	reserve($node, "flying $_", @volatile) for 1 .. 300;
	answer($node, "answered $_", '1', @volatile) for 1 .. 50;
	is(complete($node, $ticket, '"' . 'x' x 150_000 . '"'),
		'53400', 'a reply that keys in flight leave no room for is refused');
	is(evicted() - $before, 0, 'before anything is evicted');

	$node->run(
		q{DO $$
          DECLARE
              t text := (idem_intercept('{"idempotencyKey": "chatty", "id": 1}')).ticket;
          BEGIN
              FOR n IN 1 .. 3000 LOOP
                  BEGIN
                      PERFORM idem_observe(t, jsonb_build_object('id', 1, 'n', n));
                  EXCEPTION WHEN division_by_zero THEN
                  END;
              END LOOP;
              PERFORM idem_finish(t);
          END $$});
	is(outcome($node, 'chatty'), 'replay {"n": 3000, "id": 1}', 'a subtransaction for each line');
	is(evicted() - $before, 0, 'does not keep every line in memory');
	empty();
};

subtest 'nor for a key that is itself in the way, or a limit that cannot be met' => sub {
	my $before = evicted();
	my $ticket = $node->value(q{SELECT ticket FROM idem_intercept('{"idempotencyKey": "big", "id": 1}')});
	my $observe = q{SELECT idem_observe($1, jsonb_build_object('id', 1, 'text', repeat('x', 140000)))};

	$node->run($observe, $ticket);
	reserve($node, "flying $_", @volatile) for 1 .. 5;
	answer($node, "answered $_", '1', @volatile) for 1 .. 50;
	is($node->sqlstate($observe, $ticket), '53400', 'a second line does not fit beside the first');

	$node->reconfigure('morphreg.idem_max_keys' => 3);
	is($node->sqlstate(begin_query('refused')), '53400', 'keys in flight exceed a lowered limit');
	is(evicted() - $before, 0, 'and neither call evicted anything');
	$node->reconfigure('morphreg.idem_max_keys' => 1000);
	empty();
};

subtest 'a lower limit takes effect with the next key' => sub {
	answer($node, "many $_", '1') for 1 .. 20;
	$node->reconfigure('morphreg.idem_max_keys' => 3);
	reserve($node, 'next');
	is($node->metric('idempotency', 'entries'), 3, 'memory shrinks to it');
};

done_testing();
