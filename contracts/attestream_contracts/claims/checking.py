"""Whether a claim in the log is true, as a monitor or an audit of the whole log decides it."""

from base64 import b64encode

import msgspec

from attestream_contracts.claims.events import Claimed, Query, RunQuery
from attestream_contracts.claims.rules import RULE, Index, answer
from attestream_contracts.errors import cause_of, quoted
from attestream_contracts.log.entry import UNREADABLE, Damage, read_entry
from attestream_contracts.text import count


class _Ruled(msgspec.Struct):
    rule: int


def read_claim(line: bytes) -> Claimed:
    """From the line of a `notary.claimed`. Raises `Damage`."""
    data = read_entry(line).data
    try:
        if (rule := msgspec.json.decode(data, type=_Ruled).rule) != RULE:
            raise Damage(f"the claim follows rule {rule}, and this version knows {RULE}; upgrade attestream")
        return msgspec.json.decode(data, type=Claimed)
    except UNREADABLE as error:
        raise Damage(f"the claim cannot be read ({cause_of(error)})") from None


def describe(query: Query) -> str:
    if isinstance(query, RunQuery):
        return f"{'the tree of ' if query.tree else ''}run {quoted(query.run, 300)}"
    labels = " and ".join(quoted(f"{key}={value}", 300) for key, value in query.labels.items())
    return f"the runs labelled {labels}"


def fault_of_claim(line: bytes, number: int, origin: str, index: Index) -> str | None:
    """Why the claim at index `number` of the log does not hold. `index` must reach that far.

    A claim of another origin is passed over: it was about another log, and proves nothing under this one.
    """
    try:
        claim = read_claim(line)
    except Damage as damage:
        return str(damage)
    as_of, about = claim.as_of, f"the claim about {describe(claim.query)}"
    if as_of.origin != origin:
        return None
    if as_of.size > number or b64encode(index.root_at(as_of.size)).decode() != as_of.root:
        return f"{about} rests on another history: this log never had that root at {as_of.size:,} lines"
    found = answer(claim.query, as_of.size, index)
    if found.digest == claim.answer:
        return None
    entries = count(sum(each.length for each in found.chains.values()), "entry", "entries")
    true = f"{entries} in {count(len(found.chains), 'chain')}, with the digest {found.digest}"
    return f"{about} is false: the first {as_of.size:,} lines hold {true}, and it says {claim.answer}"
