'use strict';

// Prisma's adapter is what reads each raw query's columns. A generated client is not tested,
// because `prisma generate` downloads an engine that npm does not have.

const assert = require('node:assert/strict');
const { randomUUID } = require('node:crypto');
const { test } = require('node:test');
const { PrismaPg } = require('@prisma/adapter-pg');

test('trap: a result of type interval cannot be read', async (t) => {
  const adapter = await new PrismaPg({}).connect();
  t.after(() => adapter.dispose());
  const name = randomUUID();
  const query = (sql) => adapter.queryRaw({ sql, args: [name], argTypes: [{ scalarType: 'string', arity: 'scalar' }] });
  await query('SELECT morphreg.pool_define($1, 0)');
  await query(`SELECT 1 FROM morphreg.pool_admit($1, 'node', $1)`);

  await assert.rejects(query('SELECT morphreg.pool_next_read($1)'), {
    cause: { kind: 'UnsupportedNativeDataType', type: 'interval' },
  });
  const { rows: [[seconds]] } = await query('SELECT extract(epoch FROM morphreg.pool_next_read($1))::float8');
  assert.equal(typeof seconds, 'number');
});
