"""The media that a worker holds for one caller. Each source is asked for once, checked, and shared by its jobs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from protocol.errors import Unavailable
from protocol.framing import ProtocolError, verified
from protocol.listener import Send
from protocol.messages import Need

MAX_BYTES_ON_LOOP = 1 << 20  # a larger source is hashed on a thread, so that control messages do not wait for it
_LARGE_BYTES = 16 << 20  # such a source has threads apart, so that small ones do not wait for it
MISNAMED = "a source does not hash to its name"

# One at a time is a gigabyte a second. A faster burst would only take the interpreter from the thread that feeds a GPU.
_hashing = ThreadPoolExecutor(1, "hash")
_hashing_large = ThreadPoolExecutor(2, "hash large")


@dataclass(slots=True)
class HeldSource:
    num_bytes: int | None  # as announced, if it was
    has_come: bool = False
    data: bytes | None = None  # None until it has come and has been checked
    jobs: set[int] = field(default_factory=set)
    is_asked_for: bool = False
    checked: asyncio.Event = field(default_factory=asyncio.Event)

    def finish_check(self, data: bytes | None) -> None:
        self.data = data
        self.checked.set()


class Sources:
    def __init__(self, send: Send) -> None:
        self.num_bytes = 0  # as announced
        self._send = send
        self._held: dict[bytes, HeldSource] = {}
        self._names: dict[int, set[bytes]] = {}  # by job

    def sizes(self) -> list[int]:
        return [source.num_bytes or 0 for source in self._held.values()]

    def hold(self, name: bytes, job: int, num_bytes: int | None = None) -> None:
        if name not in self._held:
            self._held[name] = HeldSource(num_bytes)
            self.num_bytes += num_bytes or 0
        self._held[name].jobs.add(job)
        self._names.setdefault(job, set()).add(name)

    def release(self, job: int) -> None:
        for name in self._names.pop(job, ()):
            source = self._held[name]
            source.jobs.remove(job)
            if not source.jobs:
                del self._held[name]
                self.num_bytes -= source.num_bytes or 0

    async def load(self, name: bytes) -> bytes:
        """A held source's bytes. Asks the caller for them unless they have come."""
        source = self._held[name]
        if not source.has_come and not source.is_asked_for:
            source.is_asked_for = True
            self._send(Need(name), None)
        await source.checked.wait()
        if source.data is None:
            raise Unavailable(MISNAMED)
        return source.data

    def supply(self, name: bytes, payload: memoryview) -> None:
        source = self._held.get(name)
        if source is None or source.has_come:
            return  # its jobs were cancelled meanwhile
        if source.num_bytes not in (None, len(payload)):
            raise ProtocolError(f"a source has {len(payload)} bytes, and was announced with {source.num_bytes}")
        source.has_come = True
        if len(payload) <= MAX_BYTES_ON_LOOP:
            source.finish_check(verified(name, payload))
        else:
            threads = _hashing if len(payload) < _LARGE_BYTES else _hashing_large
            checking = asyncio.get_running_loop().run_in_executor(threads, verified, name, payload)
            checking.add_done_callback(lambda done: source.finish_check(done.result()))
