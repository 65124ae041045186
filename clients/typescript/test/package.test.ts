/** The tarball, as a user gets it. */

import assert from 'node:assert/strict';
import { mkdtemp, readFile, symlink, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { fileURLToPath } from 'node:url';
import { run } from './support/server.js';

const source = fileURLToPath(new URL('..', import.meta.url));

test('the tarball installs outside the checkout, and runs the README’s first example', async (t) => {
  const project = await mkdtemp(join(tmpdir(), 'project-'));
  const inProject = async (program: string, ...args: string[]) => (await run(program, args, { cwd: project })).stdout;
  const installed = (file: string) => readFile(join(project, 'node_modules/morphreg', file), 'utf8');
  const link = (name: string) => symlink(join(source, 'node_modules', name), join(project, 'node_modules', name));

  await writeFile(join(project, 'package.json'), '{"type": "module"}');
  const tarball = (await inProject('npm', 'pack', '--silent', source)).trim();
  await inProject('npm', 'install', '--offline', '--no-audit', `./${tarball}`);

  await t.test('it has the extension’s version', async () => {
    const { version } = JSON.parse(await installed('package.json')) as { version: string };
    assert.ok(
      (await readFile(join(source, '../../morphreg.control'), 'utf8')).includes(`default_version = '${version}'`),
    );
  });

  await t.test('it loads with no driver and no Express, also by require', async () => {
    const script = `console.log(typeof require('morphreg').Client, typeof require('morphreg/express').idempotency)`;
    assert.equal(await inProject(process.execPath, '--input-type=commonjs', '--eval', script), 'function function\n');
  });

  const readme = await installed('README.md');
  const blocks = (language: string) =>
    Array.from(readme.matchAll(new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\``, 'gms')), ([, code = '']) => code);

  await t.test('the example prints what the README says, and ends', async () => {
    await link('pg');
    await writeFile(join(project, 'example.mjs'), blocks('js')[0] ?? '');
    assert.equal(await inProject(process.execPath, 'example.mjs'), blocks('text')[0]);
  });

  await t.test('the README’s other examples compile against its declarations', async () => {
    await Promise.all(['@types', 'express', 'postgres'].map(link));
    const given = await readFile(join(source, 'test/support/readme.txt'), 'utf8');
    await writeFile(join(project, 'readme.ts'), given + blocks('ts').join('\n'));
    const tsc = [
      join(source, 'node_modules/typescript/bin/tsc'),
      '--strict',
      '--noEmit',
      '--skipLibCheck',
      '--module',
      'nodenext',
    ];
    await inProject(process.execPath, ...tsc, 'readme.ts').catch((error: unknown) =>
      assert.fail((error as { stdout: string }).stdout),
    );
  });
});
