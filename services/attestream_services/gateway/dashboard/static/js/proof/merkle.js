// RFC 6962 inclusion proofs, checked as in RFC 9162 section 2.1.3.2.

import { fromBase64, sha256, toBase64, utf8 } from "./bytes.js";

const HASH_BYTES = 32;

/** An entry's hash, which is also its leaf in the tree. */
export const leafHash = (line) => sha256([0], utf8(line));

export async function provesInclusion(leaf, { index, hashes }, { size, root }) {
  if (!(index >= 0 && index < size)) return false;
  // BigInt, because the shifts of a Number stop at 32 bits.
  let [at, last, hash] = [BigInt(index), BigInt(size - 1), leaf];
  for (const sibling of hashes.map(fromBase64)) {
    if (last === 0n || sibling.length !== HASH_BYTES) return false;
    if (at & 1n || at === last) {
      hash = await sha256([1], sibling, hash);
      while (at && !(at & 1n)) [at, last] = [at >> 1n, last >> 1n];
    } else {
      hash = await sha256([1], hash, sibling);
    }
    [at, last] = [at >> 1n, last >> 1n];
  }
  return last === 0n && toBase64(hash) === root;
}
