"""Settings of the links between stages."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

Transport = Literal["auto", "socket", "nixl", "zmq"]
Bind = Annotated[str, "tcp://HOST:PORT or ipc://PATH. Any host but loopback needs a shared key."]


@dataclass(frozen=True)
class BindOptions:
    """Where a worker listens. Each stage has its own default port."""

    bind: Bind
    metrics_port: Annotated[int | None, "Serve /health, /ready and /metrics on this port of the bound host."] = None
    drain_timeout: Annotated[float, "Seconds that accepted work gets to finish after SIGTERM."] = 25.0
    transport: Annotated[
        Transport,
        "How results travel. auto is shared memory on one host, else a socket of their own, else ZMQ. "
        "nixl is for hosts with RDMA, and the shared key does not cover it.",
    ] = "auto"
    payload_port: Annotated[int | None, "The TCP port of that socket. Default: any free one."] = None


@dataclass(frozen=True)
class LinkOptions:
    """How stages prove themselves to each other. Every process of one deployment takes the same values."""

    shared_key: Annotated[
        str | None, "A random secret of 16 characters or more that stages prove to each other. Needed off loopback."
    ] = field(default=None, repr=False)
    shared_key_file: Annotated[str | None, "A file that holds the shared key."] = None
    encrypt: Annotated[bool, "Encrypt the traffic between stages with CURVE, keyed from the shared key."] = False
