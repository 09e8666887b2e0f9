"""Seeded damage to valid inputs. `FUZZ_ROUNDS=20000 FUZZ_SEED=7` makes a longer, or another, run."""

import json
import os
import re
from contextlib import contextmanager
from random import Random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "120"))
SEED = os.environ.get("FUZZ_SEED", "0")

VALUES = [
    *(b"null", b"true", b"false", b"[]", b"{}", b"[null]", b"[[]]", b"[{}]", b'{"a":{}}', b'["a",1]'),
    *(b"0", b"-1", b"-0", b"1.0", b"0.5", b"1e400", b"-1e400", b"1e-400", b"NaN", b"Infinity"),
    *(b"9007199254740992", b"9223372036854775808", b"9" * 400, b"9" * 5000, b"1e99999999999999999999"),
    *(
        b'""',
        b'" "',
        b'"\\u0000"',
        b'"\\ud83d"',
        b'"\\n```\\n"',
        b'"../.."',
        b'"NaN"',
        b'"\xc2\xb2"',
        b'"-1"',
    ),
    *(b'"0001-01-01T00:00:00+23:59"', b'"9999-12-31T23:59:59-23:59"', b'"2026-02-30T00:00:00Z"'),
    *(b'"%b"' % (b"x" * 300), b'"%b"' % (b"9" * 5000), b"[" * 120 + b"]" * 120, b"[" * 600 + b"]" * 600),
    b"[" * 3000 + b"]" * 3000,
]
NOISE = [
    *(b"\0", b"\xff", b"\xed\xa0\x80", b"\xef\xbb\xbf", b"\xe2\x80\xa8", b"\x80" * 11),
    *(b"\n", b"\r", b"\n\n", b" ", b'"', b"\\", b",", b"{", b"}", b"[", b"]", b"```", b"## ", b"9" * 30),
]
_VALUE_START = re.compile(rb'(?<=":)\s*|(?<=\[)\s*')
_KEY = re.compile(rb'"[\w$.]+"(?=:)')


def _with_other_value(random, data):
    """Keeps the JSON valid, so that the damage gets past the syntax to the rules behind it."""
    starts = [found.end() for found in _VALUE_START.finditer(data)]
    if not starts:
        return data
    (start, end), (other, other_end) = (_value_at(data, random.choice(starts)) for _ in range(2))
    value = data[other:other_end] if random.random() < 0.2 else random.choice(VALUES)
    return data[:start] + value + data[end:]


def _value_at(data, start):
    try:
        return start, json.JSONDecoder().raw_decode(data.decode("latin-1"), start)[1]
    except (ValueError, RecursionError):
        return start, start


def _with_other_key(random, data):
    keys = list(_KEY.finditer(data))
    if not keys:
        return data
    key = random.choice(keys)
    return data[: key.start()] + random.choice([b'"other"', random.choice(keys)[0]]) + data[key.end() :]


def _with_other_lines(random, data):
    lines = data.split(b"\n")
    place = random.randrange(len(lines))
    lines[place : place + random.randint(0, 2)] = random.choices(lines, k=random.randint(0, 2))
    return b"\n".join(lines)


def _with_other_bytes(random, data):
    start = random.randint(0, len(data))
    end = start + random.choice([0, 1, 1, 1, 4, 50, len(data)])
    return data[:start] + random.choice([b"", random.randbytes(1), random.choice(NOISE)]) + data[end:]


JSON = [*[_with_other_value] * 4, _with_other_key]
BYTES = [_with_other_bytes]
ANY = [*JSON, *BYTES * 2, _with_other_lines]


def mutated(random, data, ways=ANY):
    for _ in range(random.choice([1, 1, 2, 3])):
        data = random.choice(ways)(random, data)
    return data


def rounds(share=1.0):
    """A generator of random numbers for each round, and a context that names the round if it fails."""
    for number in range(int(ROUNDS * share)):
        yield Random(f"{SEED}/{number}"), _naming(number)


@contextmanager
def _naming(number):
    try:
        yield
    except BaseException as failure:
        failure.add_note(f"in round {number} of FUZZ_SEED={SEED}")
        raise
