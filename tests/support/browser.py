"""A browser's tab on the dashboard, and a gateway that a test may take away from it."""

import socket
import subprocess

import httpx

from tests.support.stack import ATTESTREAM, START_TIMEOUT_S
from tests.support.waiting import wait_until


class Tab:
    def __init__(self, page, url, namespace):
        self.page, self.url, self.namespace = page, url, namespace
        self.errors, self._expected = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))

    def open(self, path=""):
        self.page.goto(f"{self.url}/#/{self.namespace}/{path}")

    def expect_errors(self, *texts):
        """Chromium logs each request that fails, also where the page deals with it."""
        self._expected += texts

    def unexpected_errors(self):
        return [error for error in self.errors if not any(text in error for text in self._expected)]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def card(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    @property
    def main(self):
        return self.page.locator("main")

    @property
    def outcome(self):
        """On a run's page."""
        return self.page.locator(".run-heading .badge")

    @property
    def connection(self):
        return self.page.locator(".connection")


class Gateway:
    """One more gateway on a running stack. After `kill()`, `start()` brings it back on the same port."""

    def __init__(self, stack, *flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [*ATTESTREAM, "serve", "gateway", "--http-port", str(port), *flags]
        self._env = stack.env

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._process = subprocess.Popen(self._command, env=self._env, stdin=subprocess.DEVNULL)
        try:
            wait_until(self._answers, START_TIMEOUT_S)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        assert self._process.poll() is None, "the gateway exited"
        try:
            with httpx.Client(trust_env=False, verify=False) as http:
                return http.get(f"{self.url}/healthz").is_success
        except httpx.TransportError:
            return False
