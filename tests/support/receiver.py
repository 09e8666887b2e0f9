"""A webhook's receiver, on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import standardwebhooks


class Posted(NamedTuple):
    path: str
    headers: dict
    body: bytes
    status: int


class Receiver:
    """A context manager. It answers with `status` and `headers`, once `answering` is set."""

    def __init__(self, status=204, headers=(), tls=None):
        self.status, self.headers, self.requests = status, dict(headers), []
        self.answering = threading.Event()
        self.answering.set()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body, status = self.rfile.read(int(self.headers["Content-Length"])), receiver.status
                receiver.requests.append(Posted(self.path, dict(self.headers), body, status))
                receiver.answering.wait()
                self.send_response(status)
                for header in receiver.headers.items():
                    self.send_header(*header)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None  # a sender may hang up first
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}/hooks/hidden-path?key=hidden-query"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def messages(self, secret):
        """The bodies that it took, each checked by the convention's own library."""
        verify = standardwebhooks.Webhook(secret).verify
        return [verify(each.body, each.headers) for each in self.requests if each.status < 300]
