# watch sleeps until one of its own tickets changes, whatever the cause.
use strict;
use warnings;

use Morphreg::Pool qw(fresh_pool take woken);
use Morphreg::Queue qw(enqueue statuses watching news);
use Morphreg::Test qw(start_node wait_until);
use PostgreSQL::Test::Utils qw(slurp_file);
use Test::More;

# The alarm that a wait for a lock leaves behind would hide a lost wake-up.
my $node = start_node('main', autovacuum => 'off', deadlock_timeout => '1h');
my $other = $node->session;

# So would the alarm that flushes a session's statistics, up to 10 seconds after any statement.
# Each watch is therefore the first statement of a new session.
my $watcher;
sub new_watcher { return $watcher = $node->session }

# How to fill the pool, and then how to make room, with the holder's ticket for %s.
my $open = q{SELECT ticket FROM pool_open('p', lease => '1 h')};
for my $case (
	[ 'a close', $open, q{SELECT pool_close('%s')} ],
	[ 'a lapse', $open, q{SELECT renew('%s', '30 ms')} ],
	[ 'an eviction', $open, 'SELECT pool_evict(identity, fence) FROM pool_sessions' ],
	[ 'a resize', $open, q{SELECT pool_define('p', 2)} ],
	[ 'an edit of the table', $open, 'UPDATE pools SET pool = 2' ],
	[ 'a rollback', q{BEGIN; SELECT pool_enqueue('p', '1 h')}, 'ROLLBACK' ],
	[ 'a commit', q{BEGIN; SELECT pool_open('p', xact => true)}, 'COMMIT' ],
	[ 'the end of a guard', qq{BEGIN; SELECT guard(ticket), pool_close(ticket) FROM ($open) AS o}, 'COMMIT' ],
	[ 'DISCARD ALL', q{SELECT pool_open('p')}, 'DISCARD ALL' ],
	[ 'a placement that lapses', q{SELECT pool_admit('p', 'n', 'r')}, q{SELECT pool_admit('p', 'n', 'r', lease => '30 ms')} ],
	[ 'a drop that is rolled back', q{BEGIN; SELECT pool_drop('p')}, 'ROLLBACK' ])
{
	my ($what, $fill, $free) = @{$case};

	fresh_pool($node, 1);
	my $holder = $other->value($fill);
	watching(new_watcher(), enqueue($node) => 'queued');
	$other->run($free =~ s/%s/$holder/r);
	is(news($watcher), '1 held', "served by $what");
}

subtest 'lapses, with no other traffic' => sub {
	for my $behind (0, 100)
	{
		fresh_pool($node, 2);
		my ($holder, $heavy, $next, $after) = map { enqueue($node, "weight => $_") } 1, 2, 1, 1;
		$node->run(q{SELECT pool_enqueue('p', '1 h') FROM generate_series(1, $1::int)}, $behind);

		$node->run(q{SELECT renew($1, '100 ms')}, $heavy);
		new_watcher()->start(q{SELECT * FROM watch($1, '{queued}', '1 h')}, [$next]);
		is(news($watcher), '1 held', "of a request ahead, with $behind behind");

		watching(new_watcher(), $after => 'queued', $holder => 'held');
		$node->run(q{SELECT renew($1, '30 ms')}, $next);
		is(news($watcher), '1 held', 'of a holder');

		watching(new_watcher(), $after => 'held', $holder => 'held');
		$node->run(q{SELECT renew($1, '30 ms')}, $holder);
		is(news($watcher), '2 ended', 'of its own ticket');
	}
};

for my $case (
	[ 'pool_close', q{SELECT pool_close('%s')} ],
	[ 'reset', q{SELECT reset('pool')} ],
	[ 'the deletion of its pool', 'DELETE FROM pools' ])
{
	fresh_pool($node, 1);
	take($node);
	my $ticket = enqueue($node);
	watching(new_watcher(), $ticket => 'queued');
	$other->run($case->[1] =~ s/%s/$ticket/r);
	is(news($watcher), '1 ended', "a request is ended by $case->[0]");
}

subtest 'instances' => sub {
	my $acquire = q{SELECT ticket FROM instance_acquire('doc', $1, lease => '1 h', host => true)};

	for my $case (
		[ 'a success', 'pending', 'instance_settle($1, true)', 'held' ],
		[ 'a failure', 'pending', 'instance_settle($1, false)', 'unfiled' ],
		[ 'a creator that lapses', 'pending', q{renew($1, '30 ms')}, 'unfiled' ],
		[ 'a host that lapses', 'held', q{renew($1, '30 ms')}, 'unfiled' ],
		[ 'a host that leaves', 'held', 'instance_release($1)', 'unfiled' ],
		[ 'unfiling', 'held', 'instance_unfile($1)', 'unfiled' ],
		[ 'an eviction', 'held', 'instance_evict(fence) FROM watch(ARRAY[$1::text])', 'ended' ])
	{
		my ($what, $before, $change, $after) = @{$case};
		my ($host, $guest) = map { $node->value($acquire, $what) } 1 .. 2;

		$node->run('SELECT instance_settle($1, true)', $host) if $before eq 'held';
		watching(new_watcher(), nonsense => 'ended', $guest => $before);
		$other->run("SELECT $change", $host);
		is(news($watcher), "2 $after", $what);
	}

	for my $case ([ COMMIT => 'held' ], [ ROLLBACK => 'unfiled' ])
	{
		my $ticket = $node->value($acquire, $case->[0]);

		$other->run('BEGIN')->run('SELECT instance_settle($1, true)', $ticket);
		watching(new_watcher(), $ticket => 'pending');
		$other->run($case->[0]);
		is(news($watcher), "1 $case->[1]", "a success counts at its $case->[0]");
	}

	my $host = $node->session;
	$host->run(q{SELECT instance_settle(ticket, true) FROM instance_acquire('doc', 'hosted', host => true)});
	watching(new_watcher(), $node->value($acquire, 'hosted') => 'held');
	$host->terminate;
	is(news($watcher), '1 unfiled', 'a host whose connection dies');

	$other->run('BEGIN');
	my $private = $node->value(q{SELECT ticket FROM instance_create('doc')});
	watching(new_watcher(), $private => 'held');
	$other->run(q{SELECT instance_promote($1, 'promoted')}, $private)->run('ROLLBACK');
	is(news($watcher), '1 unfiled', 'a promotion that is rolled back');
};

subtest 'a watch that is cut short costs nothing' => sub {
	fresh_pool($node, 1);
	my @tickets = map { enqueue($node) } 1 .. 3;
	my @seen = ($tickets[0] => 'held', $tickets[1] => 'queued');

	is(watching(new_watcher(), @seen)->cancel->collect_sqlstate, '57014', 'it can be cancelled');
	watching($node->session, @seen)->terminate;
	watching($node->session, @seen)->hang_up->wait_until_gone;
	is(statuses($node, @tickets), 'held queued queued', 'or lose its backend or its client');

	my @watchers = map { watching($node->session, $tickets[1] => 'queued') } 1 .. 2;
	$node->run('SELECT pool_close($1)', $tickets[0]);
	is(news($_), '1 held', 'the request is still next, and everyone who watches it is told') for @watchers;
};

subtest 'news is not lost while it waits for a table' => sub {
	fresh_pool($node, 0);
	my $instance = $node->value(q{SELECT ticket FROM instance_create('doc')});
	my $request = enqueue($node);

	# After an edit, a look at a request has to read the table.
	$node->run('UPDATE pools SET pool = pool');
	$other->run('BEGIN; LOCK pools');
	new_watcher()->start(q{SELECT * FROM watch($1, '{held,queued}', '1 h')}, [ $instance, $request ]);
	$watcher->wait_until_blocked('Lock');
	$other->run('SELECT instance_release($1)', $instance)->run('COMMIT');
	is(news($watcher), '1 ended', 'of a ticket that it has just looked at');

	# An edit touches no ticket, so only the table's edition tells of it. The watcher passes over the
	# first request, whose pool has been read since the last edit, and waits for the table at the second.
	$node->run(q{SELECT pool_define('first', 0)});
	my $first = $node->value(q{SELECT ticket FROM pool_enqueue('first', '1 h')});
	$node->run('UPDATE pools SET pool = pool');
	statuses($node, $first);
	$other->run('BEGIN; LOCK pools');
	new_watcher()->start(q{SELECT * FROM watch($1, '{queued,queued}', '1 h')}, [ $first, $request ]);
	$watcher->wait_until_blocked('Lock');
	$other->run(q{UPDATE pools SET pool = 1 WHERE identity = 'first'})->run('COMMIT');
	is(news($watcher), '1 held', 'of an edit that gives room to a request that it has just looked at');
};

subtest 'a change to another ticket does not wake it' => sub {
	plan skip_all => 'needs /proc' if !-r '/proc/self/status';

	# Each wake-up ends with a voluntary context switch.
	my $asleep = qr/^State:\s+S .* ^voluntary_ctxt_switches:\s+(\d+)/msx;
	my $switches = sub {
		wait_until('it sleeps', sub { (slurp_file('/proc/' . $watcher->pid . '/status') =~ $asleep)[0] });
	};

	fresh_pool($node, 1);
	my $ahead = $node->column(q{SELECT (pool_enqueue('p', '1 h')).ticket FROM generate_series(1, 200)});
	my $mine = enqueue($node);
	my $instance = $node->value(q{SELECT ticket FROM instance_acquire('doc', 'quiet')});

	# Tickets that were once watched are the ones that look for watchers.
	$node->run(q{SELECT FROM watch($1, array_fill('queued'::text, '{199}'), '1 ms')}, [ @{$ahead}[ 1 .. 199 ] ]);
	watching(new_watcher(), $mine => 'queued', $instance => 'pending');
	for my $case (
		[ 'renewals', q{renew(t, '2 h') FROM unnest($1::text[]) AS t}, [ @{$ahead}, $mine ] ],
		[ 'arrivals', q{pool_enqueue('p', '2 h', -1) FROM generate_series(1, 200)} ],
		[ 'hand-overs ahead', 'pool_close(t) FROM unnest($1::text[]) AS t', [ @{$ahead}[ 0 .. 198 ] ] ],
		[ 'other guests', q{instance_release((instance_attach('doc', 'quiet')).ticket) FROM generate_series(1, 200)} ],
		[ 'updates', 'instance_update($1, to_jsonb(n)) FROM generate_series(1, 200) AS n', $instance ])
	{
		my ($what, $sql, @values) = @{$case};
		my $before = $switches->();

		$other->run("SELECT $sql", @values);
		cmp_ok($switches->() - $before, '<=', 2, $what);
	}
	$other->run('SELECT pool_close($1)', $ahead->[-1]);
	is(news($watcher), '1 held', 'its own turn does');
};

subtest 'elsewhere' => sub {
	fresh_pool($node, 1);
	my $ticket = enqueue($node);

	$node->run('CREATE DATABASE other');
	is(statuses($node->session(dbname => 'other')->run('CREATE EXTENSION morphreg'), $ticket),
		'ended', 'another database does not know the ticket');

	my $standby = $node->standby('standby');
	is($standby->sqlstate('SELECT watch($1)', [$ticket]), '25006', 'a standby refuses watch');
	is($standby->sqlstate(q{SELECT pool_enqueue('p', '1 h')}), '25006', 'and pool_enqueue');

	watching(new_watcher(), $ticket => 'held');
	$other->run('DROP EXTENSION morphreg');
	is(woken($watcher)->collect_sqlstate, '55000', 'dropping the extension ends a watch');
};

done_testing();
