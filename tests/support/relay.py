"""A relay that stands before a real daemon, and drops or changes the requests that a test tells it to."""

import json
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


class Relay(BaseHTTPRequestHandler):
    """Gives each POST to the next of its server's `faults`, and then passes the rest on."""

    def handle(self):
        with suppress(ConnectionError):  # A client hangs up on the requests that it cancels.
            super().handle()

    def do_GET(self):
        self.server.paths.append(self.path)
        self.reply(200, self.server.listing or self.server.upstream.get("/v1/models").content)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        next(self.server.faults, Relay.pass_on)(self)

    def pass_on(self, change=lambda content: content, **headers):
        reply = self.server.upstream.post("/v1/chat/completions", json=self.body)
        self.reply(reply.status_code, change(reply.content), content_type=reply.headers["content-type"], **headers)

    def reply(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def relaying(daemon):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server,
        httpx.Client(base_url=daemon.url, trust_env=False, timeout=60) as server.upstream,
    ):
        server.faults, server.listing, server.paths = iter(()), None, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def unserved_url():
    """The port is ours, and nothing listens on it."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{port.getsockname()[1]}"


def status(number, code=None, message="no", **headers):
    return lambda relay: relay.reply(
        number, json.dumps({"error": {"code": code, "message": message}}).encode(), **headers
    )


def forever(fault):
    return iter(lambda: fault, None)
