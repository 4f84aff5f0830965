"""The front's handle on the engine: starts the ranks' processes, talks to rank 0, and notices when any of them ends."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

import msgspec

from llm_service.engine.options import EngineOptions
from llm_service.parallel.hosts import torchrun_rank
from modeling.cores import num_cores
from modeling.options import ModelOptions
from protocol import pipe
from protocol.errors import SetupError
from protocol.generation import Failed, FromEngine, Ready, Report, ToEngine
from protocol.transport.channel import Channel


class Launch(msgspec.Struct):
    """The first message to every rank."""

    model: ModelOptions
    engine: EngineOptions
    rendezvous: str
    log_level: int
    channel_descriptor: int | None = None  # rank 0's, which it inherits


class Proceed(msgspec.Struct):
    """The second: all else that shares the rank's GPU is loaded, so the cache may take what is left."""


class EngineProcesses:
    def __init__(self, size: int) -> None:
        """Starts the processes, which import torch while the front gets ready. They load nothing until `load`.

        Under torchrun, it starts this process's rank alone.
        """
        self._cleanup = ExitStack()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sockets: list[socket.socket] = []
        self._streams: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._decoder = msgspec.msgpack.Decoder(FromEngine)
        self._is_loading = False
        own = torchrun_rank()
        self._ranks = range(size) if own is None else [own]
        self._rendezvous = self._new_rendezvous() if own is None and size > 1 else "env://"
        our_channel, their_channel = socket.socketpair()
        self._channel = self._cleanup.enter_context(closing(Channel(our_channel)))
        self._channel_descriptor = their_channel.fileno()
        with their_channel:
            for rank in self._ranks:
                environment = _environment(rank, size) if own is None else dict(os.environ)
                self._spawn(environment, inherited=[self._channel_descriptor] if rank == 0 else [])

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def load(self, model: ModelOptions, engine: EngineOptions) -> None:
        """The ranks begin to load their weights, and then wait for `start`."""
        self._is_loading = True
        level = logging.getLogger("llm_service").getEffectiveLevel()
        for rank, connection in zip(self._ranks, self._sockets, strict=True):
            launch = Launch(model, engine, self._rendezvous, log_level=level)
            if rank == 0:
                launch.channel_descriptor = self._channel_descriptor
            _send_if_alive(connection, launch)

    async def start(self, model: ModelOptions, engine: EngineOptions) -> Ready:
        if not self._is_loading:
            self.load(model, engine)
        for connection in self._sockets:
            _send_if_alive(connection, Proceed())
            self._streams.append(await asyncio.open_connection(sock=connection))
        return (await asyncio.gather(*map(self._ready, range(len(self._streams)))))[0]

    def send(self, message: ToEngine) -> None:
        writer = self._streams[0][1]
        if not writer.is_closing():
            pipe.send_payloads(message, self._channel)
            writer.write(pipe.frame(message))

    async def listen(self, on_report: Callable[[Report], None]) -> str:
        """Returns, with the reason, only when a rank has gone."""

        async def relay(rank: int) -> str:
            while isinstance(report := await self._receive(rank), Report):
                on_report(report)
            return f"Rank {self._ranks[rank]} of the language model has stopped."

        tasks = [asyncio.create_task(relay(rank)) for rank in range(len(self._streams))]
        try:
            return await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """Ranks hold nothing worth saving."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        self._cleanup.close()

    def _spawn(self, environment: dict[str, str], inherited: list[int]) -> None:
        ours, theirs = socket.socketpair()
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # with -P: our own modules, whatever the folder holds
        command = [sys.executable, "-P", "-m", "llm_service.engine.process", str(theirs.fileno())]
        with theirs:
            self._processes.append(subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno(), *inherited]))
        self._sockets.append(ours)

    def _new_rendezvous(self) -> str:
        try:
            folder = tempfile.TemporaryDirectory(prefix="epd-ranks-", ignore_cleanup_errors=True)
        except OSError as error:
            raise SetupError(f"The ranks need a temporary folder ({error}). Set TMPDIR to a writable one.") from None
        return f"file://{self._cleanup.enter_context(folder)}/rendezvous"

    async def _ready(self, rank: int) -> Ready:
        match await self._receive(rank):
            case Ready() as ready:
                return ready
            case Failed(reason):
                raise SetupError(reason)
        raise SetupError(
            f"Rank {self._ranks[rank]} of the language model ended while loading. If no error stands above, the system "
            "killed it for lack of memory: try --dtype bfloat16 or a smaller model."
        )

    async def _receive(self, rank: int) -> FromEngine | None:
        with suppress(EOFError, ConnectionError):
            message = self._decoder.decode(await pipe.receive_async(self._streams[rank][0]))
            for carrier in pipe.carriers(message):
                carrier.data = await self._channel.receive_async()
            return message
        return None


def _send_if_alive(connection: socket.socket, message: msgspec.Struct) -> None:
    """Not through a stream, whose failed write would hide the last words of a rank that has ended."""
    with suppress(ConnectionError):
        connection.sendall(pipe.frame(message))


def _environment(rank: int, size: int) -> dict[str, str]:
    """What torchrun would set, for ranks that are all on this machine."""
    defaults = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}  # loopback
    if size > 1:
        defaults["OMP_NUM_THREADS"] = str(max(1, num_cores() // size))
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return defaults | dict(os.environ) | {name: str(value) for name, value in place.items()}
