-- A day in the life of one pool: two build slots and one spare place.
SET search_path = morphreg;
\pset null '(null)'

SELECT pool_define('acme/service', pool => 2, overflow => 1);

-- Three builds fill it, and a fourth is told why not.
SELECT * FROM pool_open('acme/service', 'build-1', branch => 'main', share => true) \gset one_
SELECT * FROM pool_open('acme/service', 'build-2', branch => 'dev', lease => '1 h') \gset two_
SELECT * FROM pool_open('acme/service', 'build-3') \gset three_
SELECT outcome, ticket, pool_describe(hold) FROM pool_open('acme/service', 'build-4');

-- A step of the first build joins its session.
SELECT * FROM pool_open('acme/service', 'lint-1', branch => 'main', share => true) \gset lint_
SELECT :'lint_outcome' AS outcome, :lint_fence = :one_fence AS same_fence;
SELECT kind, slot, node, branch, lifetime FROM pool_sessions ORDER BY fence, node;
SELECT * FROM pool_capacity('acme/service');

-- A scheduler asks before it dispatches, and reports what it holds back.
SELECT admission, hold FROM pool_admit('acme/service', 'build-4', 'nightly', 'dev') \gx
SELECT * FROM pool_surface_waits('nightly') \gx
SELECT state, node, run, branch FROM pool_holds;
SELECT pool_requeue('acme/service', 'build-4', 'nightly', 'dev', 2, resume => '{"step": 3}');

-- Room appears, and is kept for the node until its worker comes.
SELECT pool_close(:'two_ticket') AS closed, pool_close(:'two_ticket') AS closed_again;
SELECT pool_wait('nightly', '1 min'), pool_next_read('nightly');
SELECT * FROM pool_admit('acme/service', 'build-4', 'nightly', 'dev');
SELECT outcome FROM pool_open('acme/service', 'passer-by');
SELECT outcome, slot, warm, fence > :three_fence AS newer, pool_close(ticket)
FROM pool_open('acme/service', 'build-4', 'nightly', 'dev');

-- The idle slot is cleaned, and is then not due for a day.
SELECT slot, pool_close(ticket) FROM pool_maintain('acme/service', '1 day');
SELECT slot FROM pool_maintain('acme/service', '1 day');

-- What a user reads in an error.
SELECT guard(:'two_ticket');
SELECT pool_drop('acme/service');
SELECT pool_open('acme/other');
SELECT pool_open('acme/service', lease => '1 min', xact => true);
SELECT pool_define('acme/service', 1000001);
SELECT pool_requeue('acme/service', 'build-4', 'nightly', branch => 'dev');

-- An administrator ends what is left.
SELECT pool_evict('acme/service', :one_fence), pool_evict('acme/service', :three_fence);
SELECT pool_drop('acme/service');
