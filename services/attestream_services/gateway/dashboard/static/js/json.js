// JSON in which numbers keep their digits, as they do in the ledger.

const MAY_LOSE_DIGITS = /[\d.]{16}|\d[eE][+-]?\d{3}/;

/** A number that a double cannot hold. It counts as the nearest double, and is written as it was read. */
class Digits {
  constructor(source) {
    this.source = source;
  }
  valueOf() {
    return Number(this.source);
  }
  toJSON() {
    return JSON.rawJSON(this.source);
  }
}

function keepDigits(_, value, context) {
  const source = typeof value === "number" && context?.source;
  return source && MAY_LOSE_DIGITS.test(source) && String(value) !== source ? new Digits(source) : value;
}

export const parseJson = (text) => JSON.parse(text, MAY_LOSE_DIGITS.test(text) ? keepDigits : undefined);

/** Spans carry their messages as JSON in a string. */
export function parsed(input) {
  try {
    return typeof input === "string" && /^[[{]/.test(input) ? parseJson(input) : input;
  } catch {
    return input;
  }
}

/** Text as it is, and any other value as JSON. */
export const asText = (value, indent) =>
  typeof value === "string" ? value : JSON.stringify(value, null, indent);
