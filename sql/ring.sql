-- An agent works on a few records, and later refers to them loosely.
SET search_path = morphreg;
\pset null '(null)'

SELECT ring_admit('crm', 'agent', id, name)
FROM (VALUES (17, 'Acme Corp'), (23, 'Acme Labs'), (42, 'Globex')) AS v(id, name);
SELECT ring_admit('crm', 'agent', 17);
SELECT id, name FROM ring_snapshot('crm', 'agent');

SELECT reference, r.*
FROM unnest('{42,ACME LABS,the globex record,acme,initech}'::text[]) AS reference
LEFT JOIN ring_resolve('crm', 'agent', reference) AS r ON true;
SELECT * FROM ring_resolve('crm', 'another agent', 'globex');

-- Work that fails leaves no trace.
BEGIN;
SELECT ring_admit('crm', 'agent', 99, 'Initech');
SELECT id, name FROM ring_snapshot('crm', 'agent', max_rows => 2);
ROLLBACK;
SELECT id, name FROM ring_snapshot('crm', 'agent', max_rows => 2);

-- A dispatcher hands over every result, and the ring picks out the by-id touches.
\set result '{"id": "urn:uuid:A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", "kind": "org", "name": " Hooli "}'
SELECT * FROM ring_admissions('get', :'result');
SELECT verb, ring_observe('crm', 'agent', verb, :'result') FROM unnest('{search,get}'::text[]) AS verb;
SELECT ring_forget('crm', 'agent', 23);
SELECT id, name FROM ring_snapshot('crm', 'agent');

-- Admission forgives bad input. The other calls do not.
SELECT ring_admit('crm', NULL, 17);
SELECT ring_snapshot('crm', NULL);
SELECT ring_snapshot('crm', 'agent', -1);
SELECT ring_resolve('crm', '', 'acme');
SELECT ring_forget('crm', 'agent', repeat('i', 1025));

SELECT ring_clear('crm', 'agent');
