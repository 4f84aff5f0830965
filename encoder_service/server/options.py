"""Where an encoder listens."""

from dataclasses import dataclass

from protocol.options import Bind, BindOptions


@dataclass(frozen=True)
class ServerOptions(BindOptions):
    bind: Bind = "tcp://127.0.0.1:5555"
