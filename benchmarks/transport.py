"""The rate of a KV hand-over by each transport, beside a plain socket's in the same run. No model is loaded.

python -m benchmarks.transport [--rounds 7] [--device cuda]

Four processes stand for the two engines and their fronts, and use the real channels, listener and link. The engines
hold their pages on --device, and copy them off and onto it as the real ones do.
"""

import argparse
import asyncio
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

import numpy as np
import zmq.asyncio

from protocol.addresses import Address
from protocol.generation import PageRun
from protocol.keys import SharedKey
from protocol.link import Link
from protocol.listener import Listener, Send
from protocol.messages import Credit, Message, Piece, Status, Taken
from protocol.options import LinkOptions, Transport
from protocol.transport.channel import Channel
from protocol.transport.memory import share
from protocol.units import Fingerprint
from tests.ports import free_port

PIECE_BYTES = 8 << 20
NUM_PIECES = 64
WINDOW = 8  # pieces on their way
CHECKED_BYTES = 64
FINGERPRINT = Fingerprint("none", "float32", "none")
KEY = SharedKey(LinkOptions())
PAGES = np.random.default_rng(0).bytes(PIECE_BYTES)

Round = Callable[[], object]


def start(stack: ExitStack, target: Callable[..., object], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments, daemon=True)
    process.start()
    stack.callback(process.kill)


def send_plainly(connection: socket.socket) -> None:
    while connection.recv(1):
        for _ in range(NUM_PIECES):
            connection.sendall(PAGES)


def plain_socket(stack: ExitStack) -> Round:
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as far:
        near = stack.enter_context(server.accept()[0])
        start(stack, send_plainly, far)
    buffer = bytearray(PIECE_BYTES)

    def run() -> None:
        near.sendall(b"!")
        for _ in range(NUM_PIECES):
            assert near.recv_into(buffer, PIECE_BYTES, socket.MSG_WAITALL) == PIECE_BYTES

    return run


def exporting_engine(connection: socket.socket, device: str) -> None:
    import torch

    from llm_service.engine.running.transfer import Download

    channel = Channel(connection)
    pages = torch.frombuffer(bytearray(PAGES), dtype=torch.uint8).to(device)
    channel.send(b"loaded")
    with suppress(OSError):
        while True:
            channel.receive()
            channel.send(Download([pages]).arrays()[0].data)


def importing_engine(connection: socket.socket, device: str) -> None:
    import torch

    from llm_service.engine.running.transfer import move

    channel = Channel(connection)
    cache = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=device)
    with suppress(OSError):
        while True:
            cache.zero_()
            for _ in range(NUM_PIECES):
                cache.copy_(move(torch.frombuffer(channel.receive(), dtype=torch.uint8), cache.device))
            channel.send(cache[-CHECKED_BYTES:].cpu().numpy().tobytes())


class Exporter:
    """A worker's session, which answers each `Taken` with a piece: its engine's, or one that it holds."""

    def __init__(self, engine: Channel | None, send: Send) -> None:
        self._engine = engine
        self._send = partial(send, Piece(0, PageRun(0, 0, 1)))
        self.beat = partial(send, Status(), None)
        self._held = share(PAGES)
        self._relaying = asyncio.create_task(self._relay())

    def handle(self, message: Message, payload: memoryview | None) -> None:
        if self._engine:
            self._engine.send(b"more")
        else:
            self._send(self._held)

    def close(self) -> None:
        self._relaying.cancel()

    async def _relay(self) -> None:
        while self._engine:
            self._send(await self._engine.receive_async())


def worker(address: str, transport: Transport, engine: socket.socket | None) -> None:
    async def serve() -> None:
        channel = Channel(engine) if engine else None
        if channel:
            channel.receive()  # once the engine has loaded
        session = partial(Exporter, channel)
        await Listener(address, KEY, "worker", FINGERPRINT, Credit(WINDOW, 0), session, transport).run()

    asyncio.run(serve())


def hand_over(stack: ExitStack, loop: asyncio.Runner, transport: Transport, device: str | None) -> Round:
    """With no `device`, there are no engines."""
    address = Address("127.0.0.1", free_port())
    importer = exporter = None
    if device:
        exporter, far = socket.socketpair()
        start(stack, exporting_engine, far, device)
        near, far = socket.socketpair()
        start(stack, importing_engine, far, device)
        importer = stack.enter_context(closing(Channel(near)))
    start(stack, worker, str(address), transport, exporter)

    async def connect() -> Link:
        while socket.socket().connect_ex((address.host, address.port)):
            await asyncio.sleep(0.1)
        link = Link(zmq.asyncio.Context(), address, KEY)
        await link.open("worker", FINGERPRINT)
        while transport != "zmq" and link.transport == "ZMQ":
            await asyncio.sleep(0.01)
        return link

    async def run() -> None:
        for _ in range(WINDOW):
            link.send(Taken(0, 1))
        for number in range(NUM_PIECES):
            _, pages = await link.receive()
            assert pages is not None and pages[-CHECKED_BYTES:] == PAGES[-CHECKED_BYTES:]
            if number + WINDOW < NUM_PIECES:
                link.send(Taken(0, 1))
            if importer:
                importer.send(pages)
        if importer:
            assert await importer.receive_async() == PAGES[-CHECKED_BYTES:]

    link = stack.enter_context(closing(loop.run(connect())))
    return lambda: loop.run(run())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with asyncio.Runner() as loop, ExitStack() as stack:
        ways = {
            "A plain TCP socket": plain_socket(stack),
            "Socket, front to front": hand_over(stack, loop, "socket", device=None),
            "Socket, engine to engine": hand_over(stack, loop, "socket", arguments.device),
            "Shared memory, engine to engine": hand_over(stack, loop, "auto", arguments.device),
            "ZMQ, engine to engine": hand_over(stack, loop, "zmq", arguments.device),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(1 + arguments.rounds):  # the first warms up
            for name, run in ways.items():
                began = time.perf_counter()
                run()
                rates[name].append(NUM_PIECES * PIECE_BYTES / (time.perf_counter() - began))
    medians = {name: statistics.median(values[1:]) for name, values in rates.items()}
    print("| Way | GB/s | Over the plain socket |")
    for name, rate in medians.items():
        print(f"| {name} | {rate / 1e9:.2f} | {rate / medians['A plain TCP socket']:.2f} |")


if __name__ == "__main__":
    main()
