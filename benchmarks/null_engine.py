"""An engine with no model, which gives every request a token at each step.

`python -m benchmarks.null_engine -m epd llm ...` runs that command with it in place of the real one.
"""

import queue
import socket
import subprocess
import sys
import threading
import time
from typing import Any
from unittest import mock

import msgspec

from protocol import pipe
from protocol.generation import Abort, Load, Output, Pause, Progress, Ready, Report, Submit, ToEngine

STEP_SECONDS = 0.005  # the least between two steps
TOKEN_ID = 65
ENGINE = "llm_service.engine.process"


class NullEngine:
    def __init__(self) -> None:
        self._num_left: dict[str, int] = {}
        self._new: set[str] = set()
        self._paused: set[str] = set()

    def receive(self, message: ToEngine) -> None:
        match message:
            case Submit():
                self._num_left[message.request_id] = message.sampling.max_tokens
                self._new.add(message.request_id)
            case Abort():
                self._num_left.pop(message.request_id, None)
            case Pause(paused=True):
                self._paused.add(message.request_id)
            case Pause():
                self._paused.discard(message.request_id)

    def step(self) -> Report:
        outputs = [Output(name, [TOKEN_ID]) for name in self._num_left if name not in self._paused]
        for output in outputs:
            if output.request_id in self._new:
                output.progress = Progress(num_cached_tokens=0, queue_ms=0, encode_wait_ms=0, prefill_ms=0)
            self._num_left[output.request_id] -= 1
            if not self._num_left[output.request_id]:
                output.finish_reason = "length"
                del self._num_left[output.request_id]
        self._new.clear()
        return Report(outputs, [], Load(num_running=len(self._num_left)))


def be_the_engine(connection: socket.socket) -> None:
    inbox = queue.SimpleQueue[ToEngine]()

    def listen() -> None:
        while True:
            inbox.put(msgspec.msgpack.decode(pipe.receive(connection), type=ToEngine))

    pipe.receive(connection)  # what to load
    connection.sendall(pipe.frame(Ready(max_model_len=1 << 16, vocab_size=256)))
    threading.Thread(target=listen, daemon=True).start()
    engine = NullEngine()
    while True:
        due = time.monotonic() + STEP_SECONDS
        while not inbox.empty():
            engine.receive(inbox.get())
        connection.sendall(pipe.frame(engine.step()))
        time.sleep(max(0, due - time.monotonic()))


def run_command(arguments: list[str]) -> int:
    from epd.cli import main

    def start(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
        return subprocess.Popen(["benchmarks.null_engine" if word == ENGINE else word for word in command], **options)

    with mock.patch("llm_service.engine.launch.subprocess", mock.Mock(Popen=start)):
        return main(arguments)


if __name__ == "__main__":
    if sys.argv[1:3] == ["-m", "epd"]:
        sys.exit(run_command(sys.argv[3:]))
    be_the_engine(socket.socket(fileno=int(sys.argv[1])))
