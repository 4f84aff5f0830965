"""The rate of a KV hand-over by each transport, beside a plain socket's in the same run. No model is loaded.

python -m benchmarks.transport [--rounds 7] [--device cuda] [--nixl]

Four processes stand for the two engines and their fronts, and use the real channels, listener and link. The engines
hold a cache of Kimi K2.5's shape on --device, and move shuffled pages out of and into it with the real page store.
"""

import argparse
import asyncio
import multiprocessing
import queue
import socket
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import zmq.asyncio

from llm_service.engine.scheduling.step import PageCopy
from protocol.addresses import Address
from protocol.generation import PageRun
from protocol.keys import SharedKey
from protocol.link import BEAT_SECONDS, Link
from protocol.listener import Listener, Send
from protocol.messages import Credit, Message, Piece, Status, Taken
from protocol.options import LinkOptions, Transport
from protocol.transport.channel import Channel
from protocol.transport.memory import share
from protocol.units import Fingerprint
from tests.ports import free_port

if TYPE_CHECKING:  # it imports torch, which only the engines need
    from llm_service.engine.running.pages import PageStore

NUM_LAYERS = 61
LATENT_WIDTH = 576
PAGE_SIZE = 16
PIECE_PAGES = 7  # as many as fit a piece
PIECE_BYTES = PIECE_PAGES * NUM_LAYERS * PAGE_SIZE * LATENT_WIDTH * 2
STEP_PIECES = 16  # those of one step's 1,792 tokens
NUM_PIECES = 8 * STEP_PIECES
STEPS_AHEAD = 3  # as a worker may run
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


def page_store(device: str) -> "tuple[PageStore, list[PageCopy]]":
    """A cache with Kimi K2.5's layers and widths, and the pages of each piece."""
    import torch

    from llm_service.engine.running.pages import PageStore
    from llm_service.engine.scheduling.cache import CacheShape
    from llm_service.models.layers.state import PagedState
    from llm_service.parallel.ranks import Ranks

    num_pages = STEP_PIECES * PIECE_PAGES
    states = [PagedState(None, heads=slice(0, 1), num_heads=1, widths=(LATENT_WIDTH,)) for _ in range(NUM_LAYERS)]
    for state in states:
        state.tensors = (torch.zeros(num_pages, PAGE_SIZE, 1, LATENT_WIDTH, dtype=torch.bfloat16, device=device),)
    store = PageStore(states, CacheShape(PAGE_SIZE, {None: num_pages}), Ranks(states[0].tensors[0].device))
    shuffled = np.random.default_rng(0).permutation(num_pages).reshape(STEP_PIECES, PIECE_PAGES)
    return store, [PageCopy(pool=0, pages=pages, lane=0) for pages in shuffled.tolist()]


def export(store: "PageStore", copies: list[PageCopy]) -> list[memoryview]:
    whole, _ = store.read(PageCopy(pool=0, pages=[page for copy in copies for page in copy.pages], lane=0))
    return store.download(whole)()


def exporting_engine(connection: socket.socket, device: str) -> None:
    channel = Channel(connection)
    store, copies = page_store(device)
    store.write(copies, [memoryview(bytearray(PAGES))] * STEP_PIECES)
    channel.send(b"loaded")
    with suppress(OSError):
        while True:
            channel.receive()
            for piece in export(store, copies):
                channel.send(piece)


def importing_engine(connection: socket.socket, device: str) -> None:
    """It answers each round with the end of the last piece, as its cache holds it, and then spoils that piece."""
    channel = Channel(connection)
    store, copies = page_store(device)
    inbox = queue.SimpleQueue[memoryview]()
    zeros = memoryview(bytearray(PIECE_BYTES))

    def listen() -> None:
        with suppress(OSError):
            while True:
                inbox.put(channel.receive())

    threading.Thread(target=listen, daemon=True).start()
    while True:
        for _ in range(NUM_PIECES // STEP_PIECES):
            store.write(copies, [inbox.get() for _ in copies])
        channel.send(bytes(export(store, copies[-1:])[0][-CHECKED_BYTES:]))
        store.write(copies[-1:], [zeros])


class Exporter:
    """A worker's session, which answers each `Taken` with a step's pieces: its engine's, or one that it holds."""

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
            for _ in range(STEP_PIECES):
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
        listener = Listener(address, KEY, "worker", FINGERPRINT, Credit(NUM_PIECES, 0), session, transport)
        listening = asyncio.create_task(listener.run())
        while not listening.done():
            await asyncio.sleep(BEAT_SECONDS)
            listener.beat()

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
        for _ in range(STEPS_AHEAD):
            link.send(Taken(0, 1))
        for number in range(NUM_PIECES):
            pages = None
            while pages is None:  # a heartbeat has none
                _, pages = await link.receive()
            assert pages[-CHECKED_BYTES:] == PAGES[-CHECKED_BYTES:]
            if (number + 1) % STEP_PIECES == 0 and number + STEPS_AHEAD * STEP_PIECES < NUM_PIECES:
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
    parser.add_argument("--nixl", action="store_true")
    arguments = parser.parse_args()
    with asyncio.Runner() as loop, ExitStack() as stack:
        ways = {
            "A plain TCP socket": plain_socket(stack),
            "Socket, front to front": hand_over(stack, loop, "socket", device=None),
            "Socket, engine to engine": hand_over(stack, loop, "socket", arguments.device),
            "Shared memory, engine to engine": hand_over(stack, loop, "auto", arguments.device),
            "ZMQ, engine to engine": hand_over(stack, loop, "zmq", arguments.device),
        }
        if arguments.nixl:
            ways["NIXL, front to front"] = hand_over(stack, loop, "nixl", device=None)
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
