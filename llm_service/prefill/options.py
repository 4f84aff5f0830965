"""Where a prefill worker listens."""

from dataclasses import dataclass

from protocol.options import Bind, BindOptions


@dataclass(frozen=True)
class WorkerOptions(BindOptions):
    bind: Bind = "tcp://127.0.0.1:5600"
