"""Firefox as it is released, which Playwright cannot drive. Marionette, its own WebDriver server, can."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager
from itertools import count

from tests.support.stack import START_TIMEOUT_S
from tests.support.waiting import TIMEOUT_S, wait_until

# No name resolves, so Firefox's own services ask nobody.
PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}


class Firefox:
    """Each message is its length, a colon, and a JSON array."""

    def __init__(self, stream):
        self._stream, self._ids = stream, count(1)
        self._receive()  # its greeting
        self.send("NewSession", timeouts={"implicit": TIMEOUT_S * 1000})

    def _receive(self):
        length = b""
        while (byte := self._stream.read(1)) != b":":
            assert byte, "Firefox has ended"
            length += byte
        return json.loads(self._stream.read(int(length)))

    def send(self, command, **parameters):
        message = json.dumps([0, next(self._ids), f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, f"{command} {parameters}: {error['message']}"
        return result.get("value")

    def _find(self, xpath):
        (element,) = self.send("FindElement", using="xpath", value=xpath).values()
        return element

    def click(self, name):
        """A link or a button, by its text."""
        self.send("ElementClick", id=self._find(f'(//a | //button)[normalize-space()="{name}"]'))

    def type(self, name, text):
        """Into an input, by its name or its label."""
        field = self._find(f'//input[@name="{name}" or @aria-label="{name}"]')
        self.send("ElementSendKeys", id=field, text=text)

    def run(self, script, *args):
        return self.send("ExecuteScript", script=script, args=args)

    def expect(self, selector, *texts):
        """Wait until the selector finds one element for each text, which holds it."""
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"

        def shown():
            found = self.run(script, selector)
            return len(found) == len(texts) and all(map(str.__contains__, found, texts))

        try:
            wait_until(shown)
        except AssertionError as error:
            error.add_note(f"{selector} has {self.run(script, selector)}, and not {texts}")
            raise


@contextmanager
def started_firefox(program, profile):
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=os.environ | {"HOME": str(profile)})
    try:
        port = profile / "MarionetteActivePort"
        wait_until(
            lambda: process.poll() is not None or (port.exists() and port.read_text()), START_TIMEOUT_S
        )
        assert process.poll() is None, f"Firefox exited with {process.returncode}"
        address = ("127.0.0.1", int(port.read_text()))
        with socket.create_connection(address, START_TIMEOUT_S) as link, link.makefile("rwb") as stream:
            yield Firefox(stream)
    finally:
        process.terminate()
        process.wait()
