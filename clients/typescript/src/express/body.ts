/** The digest of a request's body, whether a parser has read it already or has yet to. */

import { createHash, type Hash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { MIMEType } from 'node:util';
import type { Request } from 'express';
import { WrongState } from '../errors.js';
import { encode } from '../json.js';
import { deferred } from '../time.js';

/** Waits for the rest of the body. Undefined if the client did not send all of it. */
export type BodyDigest = () => Promise<string | undefined>;

interface Digester {
  update(chunk: Buffer): unknown;
  digest(encoding: 'hex'): string;
}

const sha256 = (): Hash => createHash('sha256');

/** Hashes what lies between the delimiters, so that the boundary plays no part. */
export class MultipartDigester implements Digester {
  readonly #delimiter: Buffer;
  readonly #parts = sha256();
  #part = sha256();
  /** What may be the start of a delimiter. The first one need not follow a line break. */
  #tail = Buffer.from('\r\n');

  constructor(boundary: string) {
    this.#delimiter = Buffer.from(`\r\n--${boundary}`, 'latin1');
  }

  update(chunk: Buffer): void {
    let rest = Buffer.concat([this.#tail, chunk]);
    for (let end; (end = rest.indexOf(this.#delimiter)) >= 0; rest = rest.subarray(end + this.#delimiter.length)) {
      this.#parts.update(this.#part.update(rest.subarray(0, end)).digest());
      this.#part = sha256();
    }
    const safe = Math.max(rest.length - this.#delimiter.length + 1, 0);
    this.#part.update(rest.subarray(0, safe));
    this.#tail = rest.subarray(safe);
  }

  digest(): string {
    return this.#parts.update(this.#part.update(this.#tail).digest()).digest('hex');
  }
}

/** Hashes a URL-encoded form's names and values, however they are escaped. */
export class FormDigester implements Digester {
  readonly #hash = sha256();
  #tail = '';

  update(chunk: Buffer): void {
    const text = this.#tail + chunk.toString('latin1');
    this.#tail = /%[\da-f]?$/i.exec(text.slice(-2))?.[0] ?? '';
    this.#add(text.slice(0, text.length - this.#tail.length));
  }

  digest(): string {
    this.#add(this.#tail);
    return this.#hash.digest('hex');
  }

  #add(text: string): void {
    const plain = text.replace(/\+|%([\da-f]{2})?/gi, (match, hex?: string) => {
      const character = match === '+' ? ' ' : String.fromCharCode(parseInt(hex ?? '25', 16));
      return '%&='.includes(character) ? encodeURIComponent(character) : character;
    });
    this.#hash.update(plain, 'latin1');
  }
}

function mediaType(req: Request): MIMEType | undefined {
  try {
    return new MIMEType(req.headers['content-type'] ?? '');
  } catch {
    return undefined;
  }
}

function digesterFor(req: Request): Digester {
  const type = (req.headers['content-encoding'] ?? 'identity') === 'identity' ? mediaType(req) : undefined;
  const boundary = type?.type === 'multipart' && type.params.get('boundary');
  if (boundary) return new MultipartDigester(boundary);
  return type?.essence === 'application/x-www-form-urlencoded' ? new FormDigester() : sha256();
}

/** Hashes the bytes as they arrive, and leaves them in the stream for whoever reads it. */
function listenIn(req: Request): BodyDigest {
  const digester = digesterFor(req);
  const whole = deferred<boolean>();
  if (req.readableLength > 0) {
    const arrived = req.read() as Buffer | string;
    digester.update(typeof arrived === 'string' ? Buffer.from(arrived, req.readableEncoding ?? 'utf8') : arrived);
    req.unshift(arrived, req.readableEncoding ?? undefined);
  }
  if (req.complete || req.destroyed) whole.resolve(req.complete);
  req.once('close', () => whole.resolve(false));

  const push = req.push.bind(req);
  req.push = (chunk: Buffer | null, encoding) => {
    if (chunk === null) whole.resolve(true);
    else digester.update(chunk);
    return push(chunk, encoding);
  };

  return async () => {
    if (req.listenerCount('data') + req.listenerCount('readable') === 0) req.resume();
    return (await whole.promise) ? digester.digest('hex') : undefined;
  };
}

/** What multer says of an upload. */
interface Upload {
  fieldname?: string;
  originalname?: string;
  mimetype?: string;
  buffer?: Buffer;
  path?: string;
}

function unreadable(what: string): WrongState {
  return new WrongState(`the idempotency middleware cannot fingerprint ${what}: put it before what reads the body`);
}

function isEmptyObject(body: unknown): boolean {
  return typeof body === 'object' && !Buffer.isBuffer(body) && Object.keys(body ?? {}).length === 0;
}

async function digestParsed(req: Request): Promise<string> {
  const { body, file, files } = req as { body?: unknown; file?: Upload; files?: Record<string, Upload | Upload[]> };
  const uploads = [file ?? [], ...Object.values(files ?? {})].flat();
  // Express 4's parsers set an empty object also for a type that they pass over.
  const missing = body === undefined || (isEmptyObject(body) && !req.is(['json', '+json', 'urlencoded']));
  if (missing && uploads.length === 0 && req.readableDidRead) throw unreadable('a body that is not in req.body');

  const parts = [
    sha256()
      .update(Buffer.isBuffer(body) ? body : encode(body))
      .digest('hex'),
  ];
  for (const { fieldname, originalname, mimetype, buffer, path } of uploads) {
    const content = sha256();
    if (buffer) content.update(buffer);
    else if (path) for await (const chunk of createReadStream(path)) content.update(chunk as Buffer);
    else throw unreadable('an upload that is neither in memory nor on disk');
    parts.push(encode([fieldname, originalname, mimetype, content.digest('hex')]));
  }
  return sha256().update(encode(parts)).digest('hex');
}

/** Call it before the handler can read or change anything. */
export async function digestBody(req: Request): Promise<BodyDigest> {
  let digest: BodyDigest;
  if (req.readableDidRead || req.readableEnded) {
    const parsed = await digestParsed(req);
    digest = () => Promise.resolve(parsed);
  } else {
    digest = listenIn(req);
  }
  return async () => {
    const bytes = await digest();
    return bytes && `${mediaType(req)?.essence ?? ''} ${bytes}`;
  };
}
