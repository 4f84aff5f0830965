"""A worker's HTTP probes and metrics."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest

from protocol.addresses import Address
from protocol.errors import SetupError

_PASSING_STATES = {"/health": ("ready", "draining", "waiting"), "/ready": ("ready",)}


@contextlib.contextmanager
def serve_http(host: str, port: int, registry: CollectorRegistry, state: Callable[[], str]) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = _answer(self.path.partition("?")[0], registry, state())
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes would fill the log."""

    class Server(ThreadingHTTPServer):
        address_family = Address(host, port).family

    try:
        server = Server((host, port), Handler)
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot serve metrics on port {port}: {error}.") from None
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.1}, name="metrics", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _answer(path: str, registry: CollectorRegistry, state: str) -> tuple[int, bytes]:
    if path == "/metrics":
        return 200, generate_latest(registry)
    if path not in _PASSING_STATES:
        return 404, b"Try /health, /ready or /metrics.\n"
    status = 200 if state in _PASSING_STATES[path] else 503
    return status, f"{state}\n".encode()
