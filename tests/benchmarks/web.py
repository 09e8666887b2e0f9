"""The one HTTP client, for attestream and for Phoenix."""

from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from tests.benchmarks import require

PATIENCE_S = 900


class Web:
    def __init__(self, url):
        self._address = urlsplit(url).netloc

    def ask(self, path, body=None, media_type=None):
        """The status and the body."""
        with closing(HTTPConnection(self._address, timeout=PATIENCE_S)) as connection:
            connection.request(
                "POST" if body else "GET", path, body, {"Content-Type": media_type} if body else {}
            )
            response = connection.getresponse()
            return response.status, response.read()

    def get(self, path):
        status, body = self.ask(path)
        require(status == 200, f"GET {path} gave {status}: {body[:300]}")
        return body

    def export(self, bodies):
        for body in bodies:
            status, answer = self.ask("/v1/traces", body, "application/x-protobuf")
            require(status == 200, f"an export of spans gave {status}: {answer[:300]}")
