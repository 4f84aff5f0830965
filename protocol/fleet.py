"""The workers of one stage: found through DNS, kept connected, and ranked. It knows nothing of their work."""

import asyncio
import hashlib
import logging
import socket
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

import zmq.asyncio

from protocol.addresses import Address
from protocol.framing import ProtocolError
from protocol.keys import SharedKey
from protocol.link import Link, Lost
from protocol.messages import Message, Status
from protocol.units import Fingerprint

logger = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0
REDIAL_SECONDS = 0.25
REFUSED_SECONDS = 5.0
START_SECONDS = 2.0
MAX_HELD_KEYS = 1 << 16
SAME_PACE = 1.3  # equal workers measure this far apart
UNMEASURED_PACE = 1e-4  # seconds per cost, until any worker has been measured


class Worker(ABC):
    """A caller's record of one connected worker. A subclass speaks that stage's messages."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.owed: Counter[str] = Counter()  # the cost of our unanswered jobs, by kind of work
        self.held: OrderedDict[bytes, int] = OrderedDict()  # bytes of each result that its cache may still have
        self.held_bytes = 0

    @abstractmethod
    def handle(self, message: Message, payload: memoryview | None) -> None:
        """Must not block. `ProtocolError` ends the connection."""

    @abstractmethod
    def abandon(self, reason: str) -> None:
        """End every unanswered job with `Lost`."""


W = TypeVar("W", bound=Worker)


class Forecast:
    """When workers would finish, by their measured pace."""

    def __init__(self, workers: Iterable[Worker]) -> None:
        # A worker with no measurement is taken to be as fast as the best, so that it gets work and is measured.
        self._best_pace: dict[str, float] = {}
        for worker in workers:
            for kind, pace in worker.link.status.pace.items():
                self._best_pace[kind] = min(pace, self._best_pace.get(kind, pace))

    def is_measured(self, kind: str) -> bool:
        return kind in self._best_pace

    def seconds(self, worker: Worker, kind: str, cost: int) -> float:
        best = self._best_pace.get(kind, UNMEASURED_PACE)
        pace = worker.link.status.pace.get(kind, best)
        if pace <= SAME_PACE * best:
            pace = best
        return cost * pace

    def finish(self, worker: Worker) -> float:
        """Seconds until all that it holds now would be back."""
        owed = sum(self.seconds(worker, kind, cost) for kind, cost in worker.owed.items())
        return worker.link.round_trip + worker.link.status.backlog + owed


def rank(workers: Sequence[W], key: bytes, kind: str, cost: int) -> W:
    """The first worker in the key's rendezvous order that would finish about as soon as any."""
    forecast = Forecast(workers)
    finish = {worker: forecast.finish(worker) + forecast.seconds(worker, kind, cost) for worker in workers}
    soonest = min(finish.values())
    # Half a job of slack: noise does not move a key, and one job of queue does.
    close = [worker for worker in workers if finish[worker] - soonest <= forecast.seconds(worker, kind, cost) / 2]
    return max(close, key=lambda worker: hashlib.sha256(key + str(worker.link.address).encode()).digest())


class Fleet(Generic[W]):
    def __init__(
        self, names: Iterable[str], key: SharedKey, stage: str, fingerprint: Fingerprint, adopt: Callable[[Link], W]
    ) -> None:
        self.stage = stage
        self._key = key
        self._fingerprint = fingerprint
        self._adopt = adopt
        self._listed: dict[Address, list[Address]] = {Address.parse(name): [] for name in names}
        self._addresses: set[Address] = set()  # all that the names stand for now
        self._workers: dict[Address, W] = {}
        self._dialers: dict[Address, asyncio.Task[None]] = {}
        self._resolvers: list[asyncio.Task[None]] = []
        self._untried = set(self._listed)  # names not yet resolved
        self._undialed: set[Address] = set()  # addresses whose first handshake has not ended
        self._context = zmq.asyncio.Context()

    async def start(self) -> None:
        """Returns once every address has been tried, or after a moment."""
        self._resolvers = [asyncio.create_task(self._resolve(name)) for name in self._listed]
        for _ in range(int(START_SECONDS / 0.01)):
            if not self._untried and not self._undialed:
                break
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        tasks = [*self._resolvers, *self._dialers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._context.term()

    def ready(self) -> list[W]:
        """The workers that take new work."""
        return [
            worker
            for address, worker in list(self._workers.items())  # a copy: metrics are read from another thread
            if worker.link.status.state == "ready" and address in self._addresses
        ]

    def choose(self, workers: Sequence[W], key: bytes, kind: str, cost: int) -> W:
        """Where the key was last answered, since that cache has it even if it was diverted there; else by `rank`."""
        for worker in workers:
            if key in worker.held:
                return worker
        return rank(workers, key, kind, cost)

    def remember(self, key: bytes, worker: W, num_bytes: int = 0) -> None:
        """Forgets what the worker's cache must have dropped by now, so that those keys are free to move."""
        worker.held_bytes += num_bytes - worker.held.pop(key, 0)
        worker.held[key] = num_bytes
        while worker.held_bytes > worker.link.status.cache_bytes or len(worker.held) > MAX_HELD_KEYS:
            _, dropped_bytes = worker.held.popitem(last=False)
            worker.held_bytes -= dropped_bytes

    async def _resolve(self, name: Address) -> None:
        while True:
            try:
                self._listed[name] = await asyncio.to_thread(name.resolve)
            except OSError as error:
                if name in self._untried:
                    logger.warning("No %s is listed at %s yet: %s", self.stage, name, error.strerror)
                if error.errno == socket.EAI_NONAME:  # any other error is DNS failing, not the workers leaving
                    self._listed[name] = []
            self._addresses = {address for addresses in self._listed.values() for address in addresses}
            for address in self._addresses - self._dialers.keys():
                self._undialed.add(address)
                self._dialers[address] = asyncio.create_task(self._dial(address))
            self._untried.discard(name)
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _dial(self, address: Address) -> None:
        reported = ""
        try:
            while address in self._addresses:
                try:
                    await self._connect(address)
                    reported = ""
                except (Lost, ProtocolError) as error:
                    self._undialed.discard(address)
                    if str(error) != reported:
                        logger.warning("Cannot use the %s at %s: %s", self.stage, address, error)
                    reported = str(error)
                    await asyncio.sleep(REDIAL_SECONDS if isinstance(error, Lost) else REFUSED_SECONDS)
                else:
                    await asyncio.sleep(REDIAL_SECONDS)
        finally:
            del self._dialers[address]

    async def _connect(self, address: Address) -> None:
        """One connection, from its handshake, whose failure is raised, to its end."""
        link = Link(self._context, address, self._key)
        try:
            await link.open(self.stage, self._fingerprint)
            if link.status.state == "draining":
                raise Lost("it is draining")
            logger.info("Connected to the %s at %s", self.stage, address)
            self._undialed.discard(address)
            await self._listen(self._adopt(link))
        finally:
            link.close()

    def _is_wanted(self, link: Link) -> bool:
        return link.address in self._addresses and link.status.state != "draining"

    async def _listen(self, worker: W) -> None:
        link = worker.link
        reason = "it is no longer wanted"
        self._workers[link.address] = worker
        try:
            # We hang up on a draining worker, not it on us: ZMQ discards what is unread when a connection ends.
            while worker.owed.total() or self._is_wanted(link):
                message, payload = await link.receive()
                if not isinstance(message, Status):
                    worker.handle(message, payload)
                    continue
                if message.state != link.status.state:
                    logger.warning("The %s at %s is %s", self.stage, link.address, message.state)
                link.status = message
                if message.state == "stalled":
                    worker.abandon("it stalled")
        except (Lost, ProtocolError) as error:
            reason = str(error)
            logger.warning("Lost the %s at %s: %s", self.stage, link.address, reason)
        finally:
            del self._workers[link.address]
            worker.abandon(reason)
