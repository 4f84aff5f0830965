"""An encoder's Prometheus metrics, and the HTTP port that serves them beside its probes."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from protocol.errors import SetupError

if TYPE_CHECKING:
    from encoder_service.encoder import Encoder


class Metrics:
    def __init__(self, encoder: "Encoder") -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.units = Counter("epd_encoder_units", "Units ended, by outcome.", ["outcome"], registry=registry)
        self.unit_seconds = Histogram(
            "epd_encoder_unit_seconds",
            "From a unit's submission to its result.",
            ["tower"],
            buckets=[0.005 * 2**power for power in range(15)],
            registry=registry,
        )
        self.queued_units = Gauge("epd_encoder_queued_units", "Units accepted and unanswered.", registry=registry)
        self.queued_seconds = Gauge("epd_encoder_queued_seconds", "Their work at the measured pace.", registry=registry)
        self.source_bytes = Gauge("epd_encoder_source_bytes", "Media bytes held for them.", registry=registry)
        self.callers = Gauge("epd_encoder_callers", "Connected language services.", registry=registry)
        decoded = Gauge("epd_encoder_decoded_bytes", "Decoded media that waits for a tower.", registry=registry)
        decoded.set_function(lambda: encoder.decoded_bytes)
        cached = Gauge("epd_encoder_cache_bytes", "Results in the embedding cache.", registry=registry)
        cached.set_function(lambda: encoder.cache.num_bytes)


@contextmanager
def serve_http(host: str, port: int, registry: CollectorRegistry, state: Callable[[], str]) -> Iterator[None]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, now = self.path.partition("?")[0], state()
            passing = {"/health": ("ready", "draining"), "/ready": ("ready",)}
            if path == "/metrics":
                status, body = 200, generate_latest(registry)
            elif path in passing:
                status, body = 200 if now in passing[path] else 503, f"{now}\n".encode()
            else:
                status, body = 404, b"Try /health, /ready or /metrics.\n"
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """Probes would fill the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except (OSError, OverflowError) as error:
        raise SetupError(f"Cannot serve metrics on port {port}: {error}.") from None
    threading.Thread(target=server.serve_forever, args=(0.1,), name="metrics", daemon=True).start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
