"""People who work all through a round. Any request may fail for a while, but no answer may be wrong."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from tests.faults.checker.observed import Served
from tests.faults.round.producer import OverHttp, journal_line, numbered
from tests.faults.round.story import customers_story, of_run
from tests.faults.round.system import API

RETRY_WAIT_S = 0.2
SECRET = "forget"
"""Begins each word that is to be erased."""


class User:
    """A context manager. On a thread of its own it takes one turn after another, and finishes the last."""

    pause_s = 1.0

    def __init__(self, system, seed):
        self.turns, self.wrong_answers, self.authids = 0, [], {}
        self._system, self._rng, self._exits = system, random.Random(f"{seed}{type(self)}"), ExitStack()
        self._http = self._exits.enter_context(system.client(system.admin))
        self._stopping, self._thread = threading.Event(), threading.Thread(target=self._work, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._exits.close()  # which makes a turn that is still under way fail

    def stop(self):
        self._stopping.set()

    @property
    def has_finished(self):
        return not self._thread.is_alive()

    def _work(self):
        try:
            while not (self.turns and self._stopping.wait(self.pause_s)):
                self.take_turn(self.turns)
                self.turns += 1
        except Exception as error:  # a thread's failure would pass unseen
            self.wrong_answers.append(f"{type(self).__name__} failed: {error!r}")

    def producer(self, source, role="producer"):
        """Gives a function that sees events through, and journals all but a refusal with an expected code."""
        token, numbers = self._system.new_token(role), itertools.count()
        self.authids[source] = token["id"]
        way = OverHttp(source, self._exits.enter_context(self._system.client(token["token"])), self._rng)
        journal = self._exits.enter_context(
            (self._system.folder / f"{source}.journal").open("w", buffering=1)
        )

        def record(*events, expected=(), again=False):
            answered = list(way.deliver(events if again else [numbered(it, next(numbers)) for it in events]))
            for event, result in () if again else answered:
                if result.get("error", {}).get("code") not in expected:
                    journal.write(journal_line(event, result))
            return answered

        return record

    def attempt(self, method, path, timeout=3, **options):
        """The answer, or None in an outage."""
        with suppress(httpx.TransportError):
            response = self._http.request(method, API + path, timeout=timeout, **options)
            return None if response.status_code == 503 else response
        return None

    def insist(self, method, path, **options):
        while not (response := self.attempt(method, path, timeout=60, **options)):
            time.sleep(RETRY_WAIT_S)
        return response

    def expect(self, response, expected):
        """The response, if it is a true one."""
        if response and not (response.status_code == 200 and expected in response.text):
            return self.complain(response, f"no {expected}")
        return response

    def complain(self, response, fault):
        asked = f"{time.strftime('%H:%M:%S')} {response.url.raw_path.decode()}"
        self.wrong_answers.append(f"{asked}: {fault} in {response.status_code} {response.text[:300]}")


class Reader(User):
    """Writes a run, reads it back in every way, and keeps each checkpoint."""

    pause_s = 0.2

    def __init__(self, system, seed):
        super().__init__(system, seed)
        self.checkpoints, self.cosigned, self.has_cosigners = [], [], False
        self._record = self.producer("reader")

    def _read(self, path, expected, **params):
        return self.expect(self.attempt("GET", path, params=params), expected)

    def take_turn(self, number):
        run = f"reader-{number}"
        ((_, receipt),) = self._record(of_run(run, "started"))
        position = receipt["position"]
        self._read(f"/chains/run/{run}", run)
        self._read("/log", run, cursor=int(position) - 1, until=position)
        for after in ("latest", position):
            self._read(f"/runs/{run}", run, after=after)
        if keys := self._read("/keys", "attestream/"):
            self._keep_checkpoints(number, keys.text.split()[0], f"run/{run}", position)
        self._read(f"/chains/run/{run}/inclusion", run, after=position)

    def _keep_checkpoints(self, number, key, chain, position):
        if signed := self._read("/checkpoint", "attestream/", after=position if number % 2 else "latest"):
            self.checkpoints.append(Served(signed.text, key, chain))
            if self.has_cosigners and number % 10 == 0:
                found = self._read("/cosigned", "checkpoint", size=signed.text.split("\n")[1], wait=1)
                if found and (note := found.json()["checkpoint"]):
                    self.cosigned.append(Served(note, key, chain))


class Eraser(User):
    """Records a customer's runs and erases them. Then it sends them again, and looks for what is left."""

    def __init__(self, system, seed):
        super().__init__(system, seed)
        self.secrets, self._record = {}, self.producer("customer")

    @property
    def erased(self):
        return [f"run/{run}{suffix}" for run in self.secrets for suffix in ("", "-child")]

    def take_turn(self, number):
        run, secret = f"customer-{number}", f"{SECRET}{self._rng.getrandbits(64):016x}"
        answered = self._record(*customers_story(run, secret, is_large=number % 10 == 1))
        self.expect(self.insist("GET", f"/runs/{run}", params={"after": "latest"}), secret)
        self.expect(self.insist("GET", "/runs", params={"q": secret, "after": "latest"}), run)
        self.expect(self.insist("GET", f"/chains/run/{run}", params={"content": True}), secret)
        self._erase({"labels": [f"customer={run}"]})
        self.secrets[run] = secret
        self._look_for(run)
        self._record(*(event for event, _ in answered), again=True)
        for each in (run, self._rng.choice(list(self.secrets))):
            self._look_for(each)

    def _erase(self, scope):
        fingerprint = (
            self.insist("POST", "/erasures/preview", json=scope).raise_for_status().json()["fingerprint"]
        )
        erasure = scope | {"fingerprint": fingerprint, "reason": "The customer asked."}
        while not self.insist("POST", "/erasures", json=erasure).raise_for_status().json()["removed"]:
            time.sleep(RETRY_WAIT_S)

    def _look_for(self, run):
        secret = self.secrets[run]
        for each in (run, f"{run}-child"):
            views = (f"/runs/{each}{view}" for view in ("", "/steps", "/messages", "/trace"))
            for path in (
                *views,
                f"/chains/run/{each}?content=true",
                f"/runs/{each}/evidence?attachments=true",
            ):
                if (response := self.attempt("GET", path)) and secret in response.text:
                    self.complain(response, "erased text")
        if (found := self.attempt("GET", "/runs", params={"q": secret})) and run in found.text:
            self.complain(found, "an erased run")


class Approver(User):
    """Asks for an approval. Two operators race to decide it, and two workers to make the call."""

    def __init__(self, system, seed):
        super().__init__(system, seed)
        self._workers = [self.producer(f"worker-{number}") for number in range(2)]
        self._operators = [self.producer(f"operator-{number}", "operator") for number in range(2)]

    def take_turn(self, number):
        run, arguments = f"approval-{number}", {"amount": number}
        request = of_run(run, "approval_requested", approval_id="a", tool="refund", input=arguments)
        self._workers[0](of_run(run, "started", tools={"approve": ["refund"]}), request)
        self.expect(self.insist("GET", "/approvals", params={"run": run, "after": "latest"}), "refund")
        decisions = [
            of_run(run, "approval_decided", approval_id="a", decision=it) for it in ("approve", "reject")
        ]
        self._race(self._operators, self._rng.sample(decisions, 2), "approval_already_decided")
        call = {
            "name": "refund",
            "kind": "tool",
            "input": arguments,
            "approval": "a",
            "only_if_approved": True,
        }
        calls = [of_run(run, "step", step_id=worker, status="attempted", **call) for worker in "ab"]
        self._race(self._workers, calls, "not_approved")
        self._workers[0](of_run(run, "stopped", reason="completed"))

    @staticmethod
    def _race(producers, events, losers_code):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda record, event: record(event, expected=[losers_code]), producers, events))


class Keeper(User):
    """Rotates the signing key, and revokes tokens, which must stay revoked."""

    pause_s = 3.0
    TURNS_OF_A_KEY = 10

    def __init__(self, system, seed):
        super().__init__(system, seed)
        self.rotations, self._revoked = 0, []

    def take_turn(self, number):
        token = self.insist("POST", "/tokens", json={"role": "reader"}).raise_for_status().json()
        self.expect(self.insist("GET", "/settings", headers=_bearer(token)), "{")
        self.insist("DELETE", f"/tokens/{token['id']}").raise_for_status()
        self._revoked.append(token)
        for each in (token, self._rng.choice(self._revoked)):
            if (response := self.insist("GET", "/settings", headers=_bearer(each))).status_code != 401:
                self.complain(response, "a revoked token got in")
        if number % self.TURNS_OF_A_KEY == 0:
            keys = self._system.cli("keys", "--rotate")
            self._system.tell_witness(keys.split()[0])
            self.expect(self.insist("GET", "/keys"), keys)
            self.rotations += 1


def _bearer(token):
    return {"Authorization": f"Bearer {token['token']}"}
