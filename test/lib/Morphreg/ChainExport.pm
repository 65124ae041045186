# Exports chains as docs/chain-offline.md says to, and runs the offline checker.
package Morphreg::ChainExport;

use strict;
use warnings;

use Carp qw(croak);
use Exporter qw(import);
use IPC::Run;
use PostgreSQL::Test::Utils;

our @EXPORT_OK = qw(export_chains check_export);

# export_chains(NODE, DATABASE) returns the bytes of the file.
sub export_chains
{
	my ($node, $database) = @_;
	my $file = PostgreSQL::Test::Utils::tempdir() . '/chains.csv';
	my ($command) = slurp_file('docs/chain-offline.md') =~ /^(\\copy .*)$/m
	  or croak 'docs/chain-offline.md has no \copy command';

	$node->safe_psql($database, $command =~ s/'chains[.]csv'/'$file'/r);
	return slurp_file($file);
}

# check_export(BYTES, ARGUMENT...) returns the exit status, a space and the output.
sub check_export
{
	my ($bytes, @arguments) = @_;
	my $output;

	IPC::Run::run([ 'python3', '-IS', 'scripts/check_chain.py', q{-}, @arguments ],
		'<', \$bytes, '&>', \$output);
	return ($? >> 8) . " $output";
}

1;
