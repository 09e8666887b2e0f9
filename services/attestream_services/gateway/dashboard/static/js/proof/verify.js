// Checks an evidence file, as docs/reference/evidence.md specifies it, with the browser's own cryptography.
// It has no policy, so it looks at no witness and no claim: completeness is only ever asserted.

import { count, plural } from "../format.js";
import { toHex } from "../ids.js";
import { sha256, utf8 } from "./bytes.js";
import { leafHash, provesInclusion } from "./merkle.js";
import { openNote, readCheckpoint, readKeys, readManifest } from "./notes.js";

const NO_HASH = "0".repeat(64);
const OF_TRACE = /^otel-([0-9a-f]{32})(?:-[0-9a-f]{16})?$/;

function demand(holds, otherwise) {
  if (!holds) throw new Error(otherwise);
}

async function readLine(line) {
  const leaf = await leafHash(line);
  return { entry: JSON.parse(line), leaf, hash: toHex(leaf) };
}

function chainOfRun(run) {
  const [, trace] = OF_TRACE.exec(run) ?? [];
  return trace ? `otel/${trace}` : `run/${run}`;
}

/** How many contents the file discloses. Each must match the digest in its entry. */
async function checkContent({ content = {}, pinned }, lines) {
  const entries = [...lines.map(({ entry }) => entry), ...pinned.map(({ entry }) => JSON.parse(entry))];
  const sealed = new Map(entries.map((entry) => [entry.data.$ledger?.sealed, entry]));
  const disclosed = Object.entries(content).filter(([digest, each]) => each && sealed.has(digest));
  for (const [digest, { salt, json }] of disclosed) {
    const bytes = /^[0-9a-f]{64}$/.test(salt) && salt.match(/../g).map((pair) => parseInt(pair, 16));
    const matches = bytes && toHex(await sha256(bytes, utf8(json))) === digest;
    demand(matches, `the content of entry ${sealed.get(digest).seq} does not match its digest`);
  }
  return disclosed.length;
}

// Each check gets what the ones before it have proven, adds to it, and says what it found.

async function signature(known) {
  const { text, signer } = await openNote(known.evidence.checkpoint, known.keys);
  const checkpoint = readCheckpoint(text);
  demand(checkpoint.keyName === signer.name, "the checkpoint is signed by the key of another ledger");
  demand(checkpoint.namespace === known.namespace, "the checkpoint is of another namespace");
  const manifest = readManifest((await openNote(known.evidence.manifest, [signer])).text);
  demand(manifest.checkpoint === text, "the manifest was made for another checkpoint");
  demand(manifest.run === known.run, "the evidence is of another run");
  const subject = chainOfRun(known.run);
  demand(manifest.runs[known.run] === subject, "the manifest gives the chain of another run");
  Object.assign(known, { checkpoint, signer, manifest, subject });
  return `The key signed a log of ${plural(checkpoint.size, "entry", "entries")}, and this run’s length and last hash.`;
}

async function links(known) {
  known.lines = await Promise.all(known.evidence.entries.map(readLine));
  known.lines.forEach(({ entry }, at) => {
    const belongs = entry.subject === known.subject && entry.namespace === known.namespace;
    demand(belongs, `entry ${at + 1} belongs to another chain`);
    const follows = entry.seq === at + 1 && entry.prev === (known.lines[at - 1]?.hash ?? NO_HASH);
    demand(follows, `entry ${at + 1} does not follow from the entry before it`);
  });
  const disclosed = await checkContent(known.evidence, known.lines);
  const content = disclosed ? ` The content of ${plural(disclosed, "entry", "entries")} matches its digest.` : "";
  return `${plural(known.lines.length, "entry was", "entries were")} hashed here, and each holds the hash of the one before.${content}`;
}

async function inclusion({ lines, evidence: { proofs }, checkpoint }) {
  for (const [at, { leaf }] of lines.entries()) {
    const included = proofs[at] && (await provesInclusion(leaf, proofs[at], checkpoint));
    demand(included, `entry ${at + 1} is not in the signed log, so it or its proof was edited`);
    demand(at === 0 || proofs[at].index > proofs[at - 1].index, `entry ${at + 1} is out of order in the log`);
  }
  return "Every entry’s Merkle proof leads to the signed root.";
}

function whole({ lines, manifest, subject }) {
  const { length, head } = manifest.chains[subject];
  demand(
    lines.length === length,
    `the notary signed ${count(length)} entries, and the evidence has ${count(lines.length)}`,
  );
  demand(lines.at(-1).hash === head, "the last entry is not the one that the notary signed");
  return "By the operator’s word alone: the chain ends where the notary says that it does.";
}

async function pins({ lines, evidence, checkpoint }) {
  const held = new Map(lines.map(({ hash, entry }) => [hash, entry]));
  for (const { entry: line, ...proof } of evidence.pinned) {
    const { entry, leaf, hash } = await readLine(line);
    demand(await provesInclusion(leaf, proof, checkpoint), "a pinned entry is not in the signed log");
    held.set(hash, entry);
  }
  const notes = lines.map(({ entry }) => entry.data.$ledger ?? {});
  const wanted = notes.flatMap(({ parent, profile }) => [parent, profile]).filter((pin) => pin?.seq);
  for (const { hash, seq, subject } of wanted) {
    const entry = held.get(hash);
    demand(entry?.seq === seq && entry.subject === subject, `the evidence lacks entry ${seq} of ${subject}`);
  }
  const sealed = new Set([...held.values()].map((entry) => entry.data.$ledger?.sealed));
  const owned = Object.keys(evidence.content ?? {}).every((digest) => sealed.has(digest));
  demand(owned, "the evidence has content of an entry that it lacks");
  return wanted.length
    ? "The parent and profile entries that it rests on are in the same log."
    : "It rests on no entry of a parent or a profile.";
}

const CHECKS = {
  Signature: signature,
  Links: links,
  Inclusion: inclusion,
  "Nothing cut off": whole,
  Pins: pins,
};

/**
 * Gives the `checks` that ran, each `{name, passed, found}`, up to the first that failed. If none did, `proven`
 * has the `signer`, and the `outcome` in the run's stop entry if it has one.
 */
export async function verifyEvidence(evidence, { keys, namespace, run }) {
  demand(crypto.subtle, "a browser offers its cryptography only over HTTPS or on loopback; verify offline");
  const known = { evidence, namespace, run, keys: await readKeys(keys) };
  const checks = [];
  for (const [name, check] of Object.entries(CHECKS)) {
    try {
      checks.push({ name, passed: true, found: await check(known) });
    } catch (error) {
      return { checks: [...checks, { name, passed: false, found: error.message }] };
    }
  }
  const stop = known.lines.find(({ entry }) => entry.type === "run.stopped");
  return { checks, proven: { signer: known.signer.line, outcome: stop?.entry.data.$ledger.outcome } };
}
