# Primaries with a map of the tenants that they own. A name's tenant is what
# comes before its first slash.
package Morphreg::Shard;

use strict;
use warnings;

use Exporter qw(import);
use Morphreg::Test qw(start_node);

our @EXPORT_OK = qw(start_shard add_map take give_up export_of import_items arrive move);

sub add_map
{
	my ($session) = @_;

	return $session->run(
		q{CREATE TABLE tenants (name text PRIMARY KEY);
        CREATE FUNCTION owns(primitive text, name text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$ BEGIN
            RETURN EXISTS (SELECT FROM public.tenants t WHERE t.name = split_part(owns.name, '/', 1));
        END $$;
        CREATE FUNCTION owns_and_locks(primitive text, name text) RETURNS boolean LANGUAGE sql
        RETURN (SELECT true FROM tenants t WHERE t.name = split_part(owns_and_locks.name, '/', 1) FOR SHARE)});
}

sub start_shard
{
	my ($name, %settings) = @_;
	my $node = start_node($name, 'morphreg.owner_check' => 'public.owns', %settings);

	add_map($node);
	return $node;
}

sub take
{
	my ($node, $tenant) = @_;

	return $node->run('INSERT INTO tenants VALUES ($1) ON CONFLICT DO NOTHING', $tenant);
}

sub give_up
{
	my ($node, $tenant) = @_;

	return $node->run('DELETE FROM tenants WHERE name = $1', $tenant);
}

sub export_of
{
	my ($node) = @_;

	return $node->column('SELECT shard_export()');
}

# Returns how many of them the server owns.
sub import_items
{
	my ($node, $items) = @_;

	return $node->value('SELECT count(*) FILTER (WHERE shard_import(item)) FROM unnest($1::jsonb[]) AS item',
		$items);
}

# The second step of a move.
sub arrive
{
	my ($node, $tenant, $items) = @_;

	take($node->run('BEGIN'), $tenant);
	my $count = import_items($node, $items);
	$node->run('COMMIT');
	return $count;
}

# The first two steps. Returns the items.
sub move
{
	my ($tenant, $from, $to) = @_;
	my $items = export_of(give_up($from, $tenant));

	arrive($to, $tenant, $items);
	return $items;
}

1;
