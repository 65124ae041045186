/** JSON in which large integers keep their digits. Node 20 has no JSON.rawJSON, so they travel as marked strings. */

import { randomUUID } from 'node:crypto';

const MARK = randomUUID();
const MARKED = new RegExp(`"${MARK}([-.\\d]+)"`, 'g');
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[-+.\deE]*/g;

export function encode(value: unknown): string {
  const text = JSON.stringify(value, (_, item: unknown) => {
    if (typeof item === 'bigint') return `${MARK}${item}`;
    // jsonb prints 1e21 in full. The ".0" brings it back as a number.
    if (Number.isInteger(item) && !Number.isSafeInteger(item)) return `${MARK}${BigInt(item as number)}.0`;
    return item;
  }) as string | undefined;
  return text?.replace(MARKED, '$1') ?? 'null';
}

/** An integer that a number cannot hold exactly becomes a bigint. */
export function decode(text: string): unknown {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  const marked = text.replace(STRING_OR_NUMBER, (token) =>
    /^-?\d+$/.test(token) && !Number.isSafeInteger(Number(token)) ? `"${MARK}${token}"` : token,
  );
  return JSON.parse(marked, (_, item: unknown) =>
    typeof item === 'string' && item.startsWith(MARK) ? BigInt(item.slice(MARK.length)) : item,
  );
}
