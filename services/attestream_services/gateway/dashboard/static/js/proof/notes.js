// C2SP signed notes: checkpoints, manifests, and the keys that sign them.

import { toHex } from "../ids.js";
import { fromBase64, sha256, utf8 } from "./bytes.js";

const KEY = /^([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})$/;
const KEY_ID_BYTES = 4;
const CHECKPOINT = /^((attestream\/[^/\n]+)\/([^/\n]+)\/\d+)\n(\d+)\n(\S+)\n/;
const MANIFEST_TITLE = "attestream evidence manifest 1\n";

async function readKey(line) {
  const [, name, id, encoded] = KEY.exec(line) ?? [];
  const bytes = fromBase64(encoded ?? "");
  if (!name || !toHex(await sha256(utf8(`${name}\n`), bytes)).startsWith(id)) {
    throw new Error("that is not a verifier key; copy a whole line of what `attestream keys` printed");
  }
  return {
    line,
    name,
    id,
    key: await crypto.subtle.importKey("raw", bytes.slice(1), "Ed25519", false, ["verify"]),
  };
}

export function readKeys(text) {
  const lines = text.split("\n").map((line) => line.trim());
  return Promise.all(lines.filter((line) => line && !line.startsWith("#")).map(readKey));
}

/** A note's text, and the one of `keys` that signed it. */
export async function openNote(note, keys) {
  const gap = note.lastIndexOf("\n\n");
  const text = note.slice(0, gap + 1);
  for (const [, name, encoded] of note.slice(gap + 2).matchAll(/^— (\S+) (\S+)$/gm)) {
    const signature = fromBase64(encoded);
    const signer = keys.find(
      (key) => key.name === name && key.id === toHex(signature.slice(0, KEY_ID_BYTES)),
    );
    if (!signer) continue;
    if (await crypto.subtle.verify("Ed25519", signer.key, signature.slice(KEY_ID_BYTES), utf8(text))) {
      return { text, signer };
    }
    throw new Error("the signature does not match the signed text");
  }
  throw new Error("it is signed by another key");
}

/** Verifies nothing. */
export function readCheckpoint(text) {
  const [, origin, keyName, namespace, size, root] = CHECKPOINT.exec(text) ?? [];
  if (!origin) throw new Error("that is not a checkpoint of attestream");
  return { origin, keyName, namespace, size: Number(size), root };
}

export function readManifest(text) {
  if (!text.startsWith(MANIFEST_TITLE)) throw new Error("that is not a manifest");
  return JSON.parse(text.slice(MANIFEST_TITLE.length));
}
