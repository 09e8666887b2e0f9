"""One namespace of a running stack, over HTTP and through the command line."""

import io
import json
import sys
from hashlib import sha256
from typing import NamedTuple

import pytest

from attestream_services.cli import main


class Api:
    def __init__(self, stack, namespace):
        self.namespace = namespace
        self._http = stack.http
        self._prefix = f"/api/v1/{namespace}"

    def post(self, *events, body=None):
        return self._http.post(f"{self._prefix}/events", content=json.dumps(events) if body is None else body)

    def record(self, *events):
        """Append events that must all be accepted, and give their receipts."""
        response = self.post(*events)
        assert response.status_code == 200, response.text[:2000]
        return response.json()["results"]

    def get(self, path, **params):
        return self._http.get(self._prefix + path, params=params or None)

    def read(self, path, **params):
        """The JSON of an answer that reflects every write so far."""
        response = self.get(path, **{"after": "latest", **params})
        assert response.status_code == 200, response.text
        return response.json()


def verified(lines):
    """A log's entries by hash, once every link has been checked without the project's code."""
    heads, entries = {}, {}
    for line in lines:
        entry, digest = json.loads(line), sha256(b"\0" + line).hexdigest()
        seq, prev = heads.get(entry["subject"], (0, "0" * 64))
        assert (entry["seq"], entry["prev"]) == (seq + 1, prev), f"the chain forks or breaks at {line[:200]}"
        heads[entry["subject"]] = entry["seq"], digest
        entries[digest] = entry
    return entries


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def run_cli(capsys, *args, input=""):
    """Run a command in this process, on the environment's settings. Not from inside an event loop."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["attestream", *map(str, args)])
        patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode())))
        with pytest.raises(SystemExit) as ending:
            main()
    return Outcome(ending.value.code, *capsys.readouterr())
