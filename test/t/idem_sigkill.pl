# Eight clients retry the same keys, far more of them than fit in memory, while
# backends are killed. No order is made twice, and none that was acknowledged is lost.
use strict;
use warnings;

use Carp qw(croak);
use Morphreg::Idem qw(begin_query);
use Morphreg::Test qw(start_node wait_until);
use POSIX ();
use PostgreSQL::Test::Utils qw(append_to_file slurp_file);
use Test::More;
use Time::HiRes qw(sleep);

my ($clients, $kills, $max_keys, $orders_per_kill) = (8, 10, 16, 100);
my $node = start_node('main', 'morphreg.idem_max_keys' => $max_keys);
my $directory = PostgreSQL::Test::Utils::tempdir();
my $parent = $$;

# Nothing but morphreg keeps a key from being ordered twice.
$node->run(
	q{CREATE TABLE orders (id bigserial, key int);
      CREATE FUNCTION place(key jsonb) RETURNS jsonb LANGUAGE sql
      AS 'INSERT INTO orders (key) VALUES (key::int) RETURNING to_jsonb(id)'});

# Odd keys take one statement, and even keys a transaction. Returns the order's
# id, or nothing if the key is busy.
sub try_order
{
	my ($session, $key) = @_;
	my $result;

	if ($key % 2)
	{
		$result = $session->row(q{SELECT * FROM idem_run($1, 'place', $2, wait => '1s')}, $key, $key);
	}
	else
	{
		$result = $session->run('BEGIN')->row(begin_query($key, retry => 1, wait => '1s'));
		if ($result->{outcome} eq 'new')
		{
			$result->{reply} = $session->value('SELECT place($1)', $key);
			$session->run('SELECT idem_complete($1, $2)', @{$result}{qw(ticket reply)});
		}
		$session->run('COMMIT');
	}
	$result->{outcome} =~ /^(new|replay|busy)$/ or croak "key $key is $result->{outcome}";
	return $result->{reply};
}

sub is_over { return -e "$directory/stop" || getppid != $parent }

# Every client takes each key in turn, and now and then one from long ago.
sub client
{
	my ($log) = @_;
	my ($session, $next) = (undef, 1);

	local $SIG{__WARN__} = sub { };    # the server's farewells
	while (!is_over())
	{
		my $key = rand() < 0.25 ? 1 + int rand $next : $next;
		my $id = eval { try_order($session //= $node->session, $key) };

		if (defined $id)
		{
			append_to_file($log, "$key $id\n");
			$next++ if $key == $next;
		}
		elsif (my $error = $@)
		{
			append_to_file("$directory/errors", $error) if $session && $session->is_alive;
			undef $session;
			sleep 0.05;
		}
	}
	return;
}

sub spawn_client
{
	my ($log) = @_;
	my $pid = fork // croak "could not fork: $!";

	return $pid if $pid;

	# The test's own exit handlers would stop the server.
	local $SIG{__DIE__} = undef;
	srand;
	return POSIX::_exit(eval { client($log); 1 } ? 0 : 1);
}

sub await_orders
{
	my $count = $node->value('SELECT count(*) FROM orders');

	return $node->wait_for('SELECT count(*) >= $1 FROM orders', $count + $orders_per_kill);
}

append_to_file("$directory/errors", q{});
my @pids = map { spawn_client("$directory/$_.acks") } 1 .. $clients;
for (1 .. $kills)
{
	await_orders();

	# The victim is one that has written and not yet committed.
	my $victim = wait_until(
		'a client is in mid-transaction',
		sub {
			$node->value(
				q{SELECT pid FROM pg_stat_activity
                  WHERE backend_type = 'client backend' AND backend_xid IS NOT NULL});
		});
	$node->crash($victim);
}
await_orders();
append_to_file("$directory/stop", q{});
is_deeply([ map { waitpid($_, 0) && $? } @pids ], [ (0) x $clients ], 'the clients finish');
is(slurp_file("$directory/errors"), q{}, 'with no error but a lost connection');

my @acks = map { split /\n/, slurp_file($_) } glob "$directory/*.acks";
my %orders = map { $_ => 1 } @{ $node->column(q{SELECT key || ' ' || id FROM orders}) };
my %acknowledged = map { $_ => 1 } @acks;

cmp_ok(scalar keys %acknowledged, '>', 50 * $max_keys, 'far more keys than fit in memory');
cmp_ok(scalar @acks, '>', keys(%acknowledged) * 1.25, 'and many repeats');
is_deeply($node->column('SELECT key FROM orders GROUP BY key HAVING count(*) > 1'),
	[], 'no order exists twice');
is_deeply([ grep { !$orders{$_} } keys %acknowledged ], [], 'every acknowledged key has its order');
is_deeply(
	$node->column(
		q{SELECT key FROM orders LEFT JOIN idem_lookup(key::text) ON true
          WHERE reply IS DISTINCT FROM to_jsonb(id)}),
	[], 'every order replays');
note scalar(@acks) . ' acknowledgements of ' . keys(%acknowledged) . ' keys; ' . keys(%orders) . ' orders';

done_testing();
