# Twenty clients share a pool of 2 with overflow 1, and end their turns in every way.
#
# The pool's own counts are not trusted. Each client notes the server's clock after its
# open and before it lets go, so turns that overlap in those notes did hold at once.
use strict;
use warnings;

use Carp qw(croak);
use Morphreg::Pool qw(fresh_pool take give_back capacity);
use Morphreg::Test qw(start_node);
use POSIX ();
use Test::More;

my $clients = 20;
my $quota = 25;
my $seed = $ENV{MORPHREG_SEED} // int rand 1_000_000;
note "MORPHREG_SEED=$seed";

my $node = start_node('main');
fresh_pool($node, 2, 1);
$node->run(
	'CREATE TABLE turns (client int, ending text, slot int, fence bigint,
                         began timestamptz, ended timestamptz);
     CREATE TABLE satisfied (client int)');

# For each ending: the ticket's lifetime, whether it needs a transaction, and the act.
my %endings = (
	close => { act => sub { give_back(@_) or croak 'the ticket ended early' } },
	commit => { begin => 1, lifetime => 'xact => true', act => sub { $_[0]->run('COMMIT') } },
	rollback => { begin => 1, lifetime => q{lease => '1 h'}, act => sub { $_[0]->run('ROLLBACK') } },
	disconnect => { reconnect => 1, act => sub { $_[0]->hang_up } },
	lapse => {
		lifetime => q{lease => '1 h'},
		lingers => '5 ms',
		act => sub { $_[0]->run(q{SELECT renew($1, '5 ms')}, $_[1]->{ticket}) }
	});
my @endings = sort keys %endings;

# Goes on until every client has had its quota, so the fast ones could starve the slow.
sub run_client
{
	my ($client) = @_;
	my $session = $node->session;
	my $turns = 0;

	srand $seed + $client;
	while ($session->value('SELECT count(*) FROM satisfied') < $clients)
	{
		my $name = $endings[ rand @endings ];
		my $ending = $endings{$name};

		$session->run('BEGIN') if $ending->{begin};
		my $opened = take($session, q{wait => '1 h'}, $ending->{lifetime} // ());
		my $began = $session->value('SELECT clock_timestamp()');
		my $ended = $session->value('SELECT clock_timestamp() + $2::interval FROM pg_sleep($1)',
			rand 0.003, $ending->{lingers} // '0');
		$ending->{act}->($session, $opened);
		$session = $node->session if $ending->{reconnect};

		$session->run('INSERT INTO turns VALUES ($1, $2, $3, $4, $5, $6)',
			$client, $name, @{$opened}{qw(slot fence)}, $began, $ended);
		$session->run('INSERT INTO satisfied VALUES ($1)', $client) if ++$turns == $quota;
	}
	return 1;
}

sub fork_client
{
	my ($client) = @_;
	my $pid = fork // croak "could not fork: $!";

	return $pid if $pid;
	alarm 120;
	my $succeeded = eval { run_client($client) } or diag("client $client: $@");

	# A plain exit would stop the server.
	return POSIX::_exit($succeeded ? 0 : 1);
}

my @children = map { fork_client($_) } 1 .. $clients;
is(scalar(grep { waitpid($_, 0) && $? == 0 } @children), $clients, 'every client finishes');

is( $node->value(
		'SELECT max(holders) FROM (
            SELECT sum(change) OVER (ORDER BY at, change) AS holders
            FROM turns, LATERAL (VALUES (began, 1), (ended, -1)) AS event(at, change)) AS timeline'),
	3,
	'three hold at once, and never more');
is( $node->value(
		'SELECT count(*) FROM (
            SELECT began < lag(ended) OVER (PARTITION BY slot ORDER BY fence) AS early
            FROM turns WHERE slot IS NOT NULL) AS handovers WHERE early'),
	0,
	'each slot has one holder at a time, in the order of the fences');
is_deeply($node->column('SELECT DISTINCT slot FROM turns ORDER BY 1'),
	[ 1, 2, undef ], 'both slots and the overflow are used');
is_deeply($node->column('SELECT DISTINCT ending FROM turns ORDER BY 1'),
	\@endings, 'turns end in every way');
is($node->value('SELECT count(*) - count(DISTINCT fence) FROM turns'), 0, 'no fence repeats');

my $turns = $node->column('SELECT count(*) FROM turns GROUP BY client ORDER BY 1');
is(scalar(grep { $_ >= $quota } @{$turns}), $clients, 'every client gets its turns');
note "turns for each client: @{$turns}";
note 'endings: ', join ', ',
  @{ $node->column(q{SELECT ending || ' ' || count(*) FROM turns GROUP BY ending}) };

$node->wait_for('SELECT count(*) = 0 FROM pool_sessions');
is(capacity($node, qw(in_use overflow_in_use waiting admits)), '0 0 0 3', 'all is free at the end');
is_deeply([ map { take($node)->{outcome} } 1 .. 4 ],
	[qw(slot slot overflow exhausted)], 'and can be taken');

done_testing();
