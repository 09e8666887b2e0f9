"""A reader that works all through a round. Any read may fail for a while, but none may be wrong."""

import itertools
import threading
from contextlib import suppress

import httpx

from tests.support.history import started

PAUSE_S = 0.2


class Witness:
    """A context manager. It writes a run, reads it back in every way, and keeps each checkpoint."""

    def __init__(self, url):
        self.checkpoints, self.wrong_answers = [], []
        self._http = httpx.Client(base_url=f"{url}/api/v1/default", timeout=3, trust_env=False, verify=False)
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._watch)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        self._http.close()

    def _watch(self):
        for number in itertools.count():
            if self._stopping.wait(PAUSE_S):
                return
            try:
                with suppress(httpx.TransportError):
                    self._write_and_read(f"witness-{number}")
            except Exception as error:  # a thread's failure would pass unseen
                self.wrong_answers.append(f"the witness failed: {error!r}")

    def _write_and_read(self, run):
        written = self.expect(self._http.post("/events", json=started(run) | {"source": "witness"}), "hash")
        if not written:
            return
        position = written.json()["results"][0]["position"]
        self.expect(self._http.get(f"/chains/run/{run}"), run)
        self.expect(self._http.get("/log", params={"cursor": int(position) - 1, "until": position}), run)
        for after in ("latest", position):
            self.expect(self._http.get(f"/runs/{run}", params={"after": after}), run)
        if signed := self.expect(self._http.get("/checkpoint", params={"after": position}), "attestream/"):
            self.checkpoints.append(signed.text)
        self.expect(self._http.get(f"/chains/run/{run}/inclusion", params={"after": position}), run)

    def expect(self, response, expected):
        if response.status_code == 503:
            return None
        if response.status_code == 200 and expected in response.text:
            return response
        self.wrong_answers.append(
            f"{response.url.raw_path.decode()}: {response.status_code} {response.text[:300]}"
        )
        return None
