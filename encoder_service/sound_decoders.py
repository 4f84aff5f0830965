"""Decodes sound in processes of its own, for a tower on a GPU.

A minute of MP3 is 2,500 packets, each of which passes through Python. On threads they would hold the interpreter many
times as long as the tower takes for that minute.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
from queue import LifoQueue

import msgspec
import numpy as np

from processors.inputs import Samples
from processors.loader import Loader
from processors.media.recipes import Sound
from processors.options import MediaLimits
from protocol import pipe
from protocol.errors import Unavailable
from protocol.transport.channel import Channel
from protocol.units import MediaError

log = logging.getLogger(__name__)

# glibc would give each unit's arrays back to the system, and fresh pages cost as much as decoding a WAV.
_SETTINGS = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}


class _Order(msgspec.Struct):
    """The source follows."""

    recipe: Sound
    limits: MediaLimits
    num_source_bytes: int


class _Verdict(msgspec.Struct):
    """Without a refusal, the samples follow as a payload."""

    refusal: str | None = None


class SoundDecoders:
    """Thread-safe. A process that has died is replaced at its next use, and each one ends when its socket closes."""

    def __init__(self, count: int, limits: MediaLimits, niceness: int = 0) -> None:
        self._limits = limits
        self._all = [_Decoder(niceness) for _ in range(count)]
        self._idle = LifoQueue[_Decoder]()
        for decoder in self._all:
            self._idle.put(decoder)

    def load(self, recipe: Sound, source: bytes) -> Samples:
        """As `Loader.load_sound`. The samples lie in shared memory, which is used again once they are freed."""
        decoder = self._idle.get()
        try:
            values = decoder.decode(_Order(recipe, self._limits, len(source)), source)
        finally:
            self._idle.put(decoder)
        return Samples(values, recipe.padded_ending, recipe.language)

    def close(self) -> None:
        for decoder in self._all:
            decoder.stop()


class _Decoder:
    def __init__(self, niceness: int) -> None:
        self._niceness = niceness
        self._start()

    def decode(self, order: _Order, source: bytes) -> np.ndarray:
        if self._process.poll() is not None:
            self._channel.close()
            self._start()
        try:
            self._connection.sendall(pipe.frame(order))
            self._connection.sendall(source)
            verdict = msgspec.msgpack.decode(pipe.receive(self._connection), type=_Verdict)
            if verdict.refusal:
                raise MediaError(verdict.refusal)
            return np.frombuffer(self._channel.receive(), np.float32)
        except (EOFError, OSError):
            self.stop()
            log.warning("A process that decodes sound ended with status %d.", self._process.returncode)
            raise Unavailable("The process that was decoding this sound has ended.") from None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _start(self) -> None:
        self._connection, theirs = socket.socketpair()
        self._channel = Channel(self._connection)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | _SETTINGS
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(self._niceness)]
            self._process = subprocess.Popen(command, env=environment, stdin=theirs.fileno())


def _serve_one(connection: socket.socket, channel: Channel) -> None:
    order = msgspec.msgpack.decode(pipe.receive(connection), type=_Order)
    source = bytearray(order.num_source_bytes)
    pipe.receive_into(connection, memoryview(source))
    try:
        samples = Loader(order.limits).load_sound(order.recipe, bytes(source))
    except MediaError as error:
        connection.sendall(pipe.frame(_Verdict(refusal=str(error))))
        return
    connection.sendall(pipe.frame(_Verdict()))
    channel.send(np.asarray(samples.values).data.cast("B"))


def _serve(niceness: int) -> None:
    os.nice(niceness)
    for number in (signal.SIGINT, signal.SIGTERM):  # which a whole group may get, while the encoder still drains
        signal.signal(number, signal.SIG_IGN)
    connection = socket.socket(fileno=sys.stdin.fileno())
    channel = Channel(connection)
    try:
        while True:
            _serve_one(connection, channel)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
