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

/** How much of a field's start is searched for its name, and how many names are told apart. */
const HEAD = 4096;
const MOST_NAMES = 10_000;

/** A digest of a form's fields, whose order counts only among those of one name. */
class Fields {
  readonly #name: RegExp;
  readonly #padding: RegExp;
  readonly #byName = new Map<string, Hash>();
  #field = sha256();
  #head = '';

  /** `name` finds a field's name in its head, and `padding` matches what is no field. */
  constructor(name: RegExp, padding: RegExp) {
    this.#name = name;
    this.#padding = padding;
  }

  add(bytes: Buffer): this {
    this.#field.update(bytes);
    this.#head += bytes.toString('latin1', 0, HEAD - this.#head.length);
    return this;
  }

  endField(): void {
    const head = this.#head;
    if (head === '') return;
    const digest = this.#field.digest();
    [this.#field, this.#head] = [sha256(), ''];
    if (head.length < HEAD && this.#padding.test(head)) return;
    let name = this.#name.exec(head)?.[1]?.slice(0, 200) ?? '';
    if (!this.#byName.has(name) && this.#byName.size >= MOST_NAMES) name = '';
    this.#byName.set(name, (this.#byName.get(name) ?? sha256()).update(digest));
  }

  digest(): string {
    this.endField();
    const digests = Array.from(this.#byName.values(), (hash) => hash.digest('hex'));
    return sha256().update(digests.sort().join('')).digest('hex');
  }
}

/** Hashes what lies between the delimiters, so that the boundary plays no part. */
export class MultipartDigester implements Digester {
  readonly #delimiter: Buffer;
  readonly #fields = new Fields(/; ?name="?([^"\r\n;]*)/i, /^(--)?\s*$/);
  /** What may be the start of a delimiter. The first one need not follow a line break. */
  #tail = Buffer.from('\r\n');

  constructor(boundary: string) {
    this.#delimiter = Buffer.from(`\r\n--${boundary}`, 'latin1');
  }

  update(chunk: Buffer): void {
    let rest = Buffer.concat([this.#tail, chunk]);
    for (let end; (end = rest.indexOf(this.#delimiter)) >= 0; rest = rest.subarray(end + this.#delimiter.length)) {
      this.#fields.add(rest.subarray(0, end)).endField();
    }
    const safe = Math.max(rest.length - this.#delimiter.length + 1, 0);
    this.#fields.add(rest.subarray(0, safe));
    this.#tail = rest.subarray(safe);
  }

  digest(): string {
    return this.#fields.add(this.#tail).digest();
  }
}

/** Hashes a URL-encoded form's names and values, however they are escaped. */
export class FormDigester implements Digester {
  readonly #fields = new Fields(/^([^=]*)/, /^$/);
  #tail = '';

  update(chunk: Buffer): void {
    const text = this.#tail + chunk.toString('latin1');
    this.#tail = /%[\da-f]?$/i.exec(text.slice(-2))?.[0] ?? '';
    this.#add(text.slice(0, text.length - this.#tail.length));
  }

  digest(): string {
    this.#add(this.#tail);
    return this.#fields.digest();
  }

  #add(text: string): void {
    const plain = text.replace(/\+|%([\da-f]{2})?/gi, (match, hex?: string) => {
      const character = match === '+' ? ' ' : String.fromCharCode(parseInt(hex ?? '25', 16));
      return '%&='.includes(character) ? encodeURIComponent(character) : character;
    });
    for (const [n, piece] of plain.split('&').entries()) {
      if (n > 0) this.#fields.endField();
      this.#fields.add(Buffer.from(piece, 'latin1'));
    }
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
  const bytesOf = (chunk: Buffer | string) =>
    typeof chunk === 'string' ? Buffer.from(chunk, req.readableEncoding ?? 'utf8') : chunk;
  if (req.destroyed) whole.resolve(req.complete);
  req.once('close', () => whole.resolve(false));

  // To read what has arrived and put it back would show it twice to one who listens already.
  const isShared = req.listenerCount('data') > 0;
  if (isShared) {
    req.on('data', (chunk: Buffer | string) => digester.update(bytesOf(chunk))).once('end', () => whole.resolve(true));
  } else {
    if (req.readableLength > 0) {
      const arrived = req.read() as Buffer | string;
      digester.update(bytesOf(arrived));
      req.unshift(arrived, req.readableEncoding ?? undefined);
    }
    if (req.complete) whole.resolve(true);
    const push = req.push.bind(req);
    req.push = (chunk: Buffer | null, encoding) => {
      if (chunk === null) whole.resolve(true);
      else digester.update(chunk);
      return push(chunk, encoding);
    };
  }

  return async () => {
    if (isShared || req.listenerCount('data') + req.listenerCount('readable') === 0) req.resume();
    return (await whole.promise) ? digester.digest('hex') : undefined;
  };
}

/** Whether the client left before the body was read. A parser then passes it over, though it may have arrived whole. */
export function isDropped(req: Request): boolean {
  return !req.readableEnded && (req.destroyed || req.socket.readableEnded);
}

/** Stops a body that something has set flowing, which a later parser would miss. Returns what lets it go on. */
export function holdBody(req: Request): () => void {
  if (!req.readableFlowing || req.readableDidRead) return () => undefined;
  req.pause();
  return () => req.resume();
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

const compare = (a = '', b = ''): number => Number(a > b) - Number(a < b);

async function digestParsed(req: Request): Promise<string> {
  const { body, file, files } = req as { body?: unknown; file?: Upload; files?: Record<string, Upload | Upload[]> };
  const uploads = [file ?? [], ...Object.values(files ?? {})].flat();
  // Express 4's parsers set an empty object also for a type that they pass over.
  const missing = body === undefined || (isEmptyObject(body) && !req.is(['json', '+json', 'urlencoded']));
  if (missing && uploads.length === 0 && req.readableDidRead) throw unreadable('a body that is not in req.body');

  const isForm = typeof body === 'object' && !Buffer.isBuffer(body) && req.is(['urlencoded', 'multipart']);
  const fields = isForm ? Object.entries(body ?? {}).sort(([a], [b]) => compare(a, b)) : body;
  uploads.sort((a, b) => compare(a.fieldname, b.fieldname));

  const parts = [
    sha256()
      .update(Buffer.isBuffer(body) ? body : encode(fields))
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
