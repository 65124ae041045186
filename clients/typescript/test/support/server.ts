/** Servers of a test's own, to restart and promote. */

import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { appendFile, mkdtemp, rm, writeFile } from 'node:fs/promises';
import { createServer, type AddressInfo } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import type { TestContext } from 'node:test';
import { promisify } from 'node:util';
import pg from 'pg';
import type { Address } from './drivers.js';
import { until } from './waiting.js';

export const run = promisify(execFile);

/** Below the range that outgoing connections use, so that none takes the port during a restart. */
async function freePort(): Promise<number> {
  for (;;) {
    const listener = createServer().listen(10_000 + Math.floor(Math.random() * 20_000), '127.0.0.1');
    if (!(await once(listener, 'listening').catch(() => undefined))) continue;
    const { port } = listener.address() as AddressInfo;
    await once(listener.close(), 'close');
    return port;
  }
}

const at = (port: number) => ({ host: '127.0.0.1', port, user: 'postgres' });

export class Server {
  readonly address: Address & { port: number };
  readonly admin: pg.Pool;
  readonly #home: string;

  private constructor(home: string, port: number) {
    this.#home = home;
    this.address = at(port);
    // A connection is not kept, since it might be from before a restart.
    this.admin = new pg.Pool({ ...this.address, maxUses: 1 }).on('error', () => undefined);
  }

  /** A primary with the extension, or a standby of `primary`. */
  static async start(t: TestContext, primary?: Server): Promise<Server> {
    const home = await mkdtemp(join(tmpdir(), 'server-'));
    const server = new Server(home, await freePort());
    const data = join(home, 'data');
    t.signal.addEventListener('abort', () => {
      void server
        .control('stop', '--mode=immediate')
        .catch(() => undefined)
        .then(() => rm(home, { recursive: true }));
    });
    if (primary) {
      const source = `host=127.0.0.1 port=${primary.address.port} user=postgres`;
      await run('pg_basebackup', ['-d', source, '-D', data, '--write-recovery-conf', '--checkpoint=fast', '--no-sync']);
    } else {
      await run('cp', ['-Rp', join(process.env.MORPHREG_INSTALL ?? '', 'template'), data]);
    }
    await appendFile(
      join(data, 'postgresql.conf'),
      `listen_addresses = '127.0.0.1'\nport = ${server.address.port}\nunix_socket_directories = ''\n`,
    );
    await server.control('start');
    if (!primary) await server.admin.query('CREATE EXTENSION morphreg');
    return server;
  }

  async control(...command: string[]): Promise<void> {
    await run('pg_ctl', [...command, '--silent', '--pgdata=data', '--log=log'], {
      cwd: this.#home,
      env: { ...process.env, PGPORT: String(this.address.port) },
    });
  }

  /** Puts PgBouncer in front of it, in transaction mode. */
  async pooler(t: TestContext): Promise<Address> {
    const address = at(await freePort());
    await writeFile(join(this.#home, 'users'), '"postgres" ""\n');
    await writeFile(
      join(this.#home, 'pgbouncer.ini'),
      `[databases]\n* = host=127.0.0.1 port=${this.address.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1
listen_port = ${address.port}\nunix_socket_dir =\nauth_type = trust\nauth_file = users\npool_mode = transaction
server_round_robin = 1\nserver_login_retry = 0.2\n`,
    );
    const env = { PATH: `${process.env.PATH ?? ''}:/usr/sbin` };
    const pgbouncer = spawn('pgbouncer', ['pgbouncer.ini'], { cwd: this.#home, env, stdio: 'ignore' });
    t.signal.addEventListener('abort', () => pgbouncer.kill('SIGKILL'));
    await until(() =>
      run('pg_isready', ['--host=127.0.0.1', `--port=${address.port}`, '--username=postgres']).catch(() => false),
    );
    return address;
  }
}
