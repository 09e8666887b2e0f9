// Ids as they are written in a path and in a command.

const escapeByte = (byte) => `~${byte.toString(16).toUpperCase().padStart(2, "0")}`;

/** Each UTF-8 byte outside `A-Za-z0-9_-` becomes `~XX`. */
export function escapeId(id) {
  return id.replace(/[^\w-]+/g, (text) => Array.from(new TextEncoder().encode(text), escapeByte).join(""));
}

/** Also takes percent-encoding, which is what a browser makes of an id that was typed. */
export function unescapeId(text) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return text.replace(/(?:[~%][0-9a-f]{2})+/gi, (escapes) =>
    decoder.decode(Uint8Array.from(escapes.slice(1).split(/[~%]/), (pair) => parseInt(pair, 16))),
  );
}

export const toHex = (bytes) => Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");

export const randomId = () => toHex(crypto.getRandomValues(new Uint8Array(16)));
