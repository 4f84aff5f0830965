"""Ports for servers that bind them some seconds later."""

import contextlib
import itertools
import random
import socket

# Below the range from which the system gives ports to outgoing connections, and none twice in a row.
_PORTS = itertools.cycle(random.SystemRandom().sample(range(15_000, 32_000), 2000))


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
