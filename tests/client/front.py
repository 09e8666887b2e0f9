"""What stands before a gateway in production: a proxy that can answer in its place, and a certificate."""

import ssl
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes = b"<html>a proxy's page</html>"


class Front:
    """Gives `answers[last piece of the path]` in turn, and then passes requests on."""

    def __init__(self, stack):
        self.answers, self.seen, self._closing = {}, [], threading.Event()
        self.buffers = False
        """A stream hangs in it, where otherwise it is refused."""
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                answer = front._answer(stack, self.command, self.path, dict(self.headers), body)
                self.send_response(answer.status)
                for header in answer.headers.items():
                    self.send_header(*header)
                with suppress(ConnectionError):
                    self.end_headers()
                    self.wfile.write(answer.body)

            do_GET = do_POST

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/behind/a-proxy"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def _answer(self, stack, method, path, headers, body):
        self.seen.append(name := path.rpartition("/")[2])
        if self.answers.get(name):
            return self.answers[name].pop(0)
        if name == "notices":
            self._closing.wait(None if self.buffers else 0)
            return Answer(502, {})
        real = stack.http.request(method, path.removeprefix("/behind/a-proxy"), headers=headers, content=body)
        return Answer(real.status_code, dict(real.headers), real.content)

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


def certified(folder):
    """A server's TLS context for 127.0.0.1, and the file of the certificate that vouches for it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=gateway")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, ca_file, key_file = serialization.Encoding.PEM, folder / "ca.pem", folder / "key.pem"
    ca_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ca_file, key_file)
    return context, ca_file
