"""Where an encoder listens."""

from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class ServerOptions:
    bind: Annotated[str, "tcp://HOST:PORT or ipc://PATH. Any host but loopback needs a shared key."] = (
        "tcp://127.0.0.1:5555"
    )
    metrics_port: Annotated[int | None, "Serve /health, /ready and /metrics on this port of the bound host."] = None
    drain_timeout: Annotated[float, "Seconds that accepted work gets to finish after SIGTERM."] = 25.0
