"""Carries a channel's bytes through NIXL, which uses RDMA where the hosts have it. The channel's socket keeps order.

The worker copies a payload into a registered window, a slot at a time, and the caller reads each slot straight into its
own payload. Each end has an agent for this one channel, so a lost peer leaves nothing behind. No agent has a thread:
it advances only while it is asked.
"""

import importlib.util
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from protocol.transport.memory import allocate_private, copy_into

SLOT_BYTES = 2 << 20
NUM_SLOTS = 8
START_SECONDS = 60.0
INSTALL = "pip install 'epd-server[nixl]'"
_GREETING = struct.Struct("<QH")  # the window's address, and the size of the agent's metadata, which follows
_TICK = b"."  # from the worker, a slot is full; from the caller, it has been read
_POLL_SECONDS = 50e-6


def is_installed() -> bool:
    return importlib.util.find_spec("nixl") is not None


class Writer:
    """The worker's end. It is used on one thread."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._window = allocate_private(NUM_SLOTS * SLOT_BYTES)
        self._agent: Any = None
        self._num_unread = 0

    def write(self, payload: memoryview) -> None:
        """Returns once the caller has all of it. Raises `OSError`."""
        with _as_os_error():
            if self._agent is None:
                self._greet()
            for start, slot, size in _slots(len(payload)):
                self._wait_until_unread(NUM_SLOTS - 1)
                copy_into(self._window[slot : slot + size], payload[start : start + size])
                self._connection.sendall(_TICK)
                self._num_unread += 1
            self._wait_until_unread(0)

    def close(self) -> None:
        self._agent = None

    def _greet(self) -> None:
        self._agent = _new_agent()
        _register(self._agent, self._window)
        metadata = self._agent.get_agent_metadata()
        self._connection.sendall(_GREETING.pack(_address(self._window), len(metadata)) + metadata)

    def _wait_until_unread(self, limit: int) -> None:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        while self._num_unread > limit:
            self._agent.get_new_notifs()  # there are none, but without RDMA it is this that serves a read
            if not poller.poll(0):
                time.sleep(_POLL_SECONDS)
            elif ticks := self._connection.recv(self._num_unread):
                self._num_unread -= len(ticks)
            else:
                raise ConnectionError("the connection closed")


class Reader:
    """The caller's end. It is used on one thread."""

    def __init__(self, connection: socket.socket, fill: Callable[[memoryview], None]) -> None:
        """`fill` reads from the connection."""
        self.is_stopped = False  # set from another thread
        self._connection = connection
        self._fill = fill
        self._agent: Any = None
        self._worker = ""
        self._window = 0
        self._target: memoryview | None = None  # after a failure, a late read may land in it until the agent has gone

    def read(self, payload: memoryview, patience: float) -> None:
        """Raises `OSError`, as when a slot takes `patience` seconds."""
        with _as_os_error():
            if self._agent is None:
                self._meet()
            self._target = payload
            registered = _register(self._agent, payload)
            for start, slot, size in _slots(len(payload)):
                self._receive(len(_TICK))
                self._read_slot(
                    source=self._window + slot, target=_address(payload) + start, size=size, patience=patience
                )
                self._connection.sendall(_TICK)
            self._agent.deregister_memory(registered)
            self._target = None

    def close(self) -> None:
        self._agent = None
        self._target = None

    def _meet(self) -> None:
        self._agent = _new_agent()
        self._window, num_bytes = _GREETING.unpack(self._receive(_GREETING.size))
        self._worker = self._agent.add_remote_agent(self._receive(num_bytes))

    def _receive(self, num_bytes: int) -> bytes:
        self._fill(buffer := memoryview(bytearray(num_bytes)))
        return bytes(buffer)

    def _read_slot(self, *, source: int, target: int, size: int, patience: float) -> None:
        agent = self._agent
        ours, theirs = (agent.get_xfer_descs([(address, size, 0)], "DRAM") for address in (target, source))
        handle = agent.initialize_xfer("READ", ours, theirs, self._worker)
        try:
            state = agent.transfer(handle)
            deadline = time.monotonic() + patience
            while state == "PROC" and not self.is_stopped and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                state = agent.check_xfer_state(handle)
        finally:
            handle.release()
        if state != "DONE":
            raise OSError(f"a NIXL read failed, or did not end within {patience:g} s")


def _slots(num_bytes: int) -> Iterator[tuple[int, int, int]]:
    """Each part of a payload: its start, the start of its slot in the window, and its size."""
    for start in range(0, num_bytes, SLOT_BYTES):
        yield start, start % (NUM_SLOTS * SLOT_BYTES), min(SLOT_BYTES, num_bytes - start)


def _new_agent() -> Any:
    import nixl  # an optional extra

    return nixl.nixl_agent(f"epd-{secrets.token_hex(8)}", nixl.nixl_agent_config(enable_prog_thread=False))


def _register(agent: Any, memory: memoryview) -> Any:
    return agent.register_memory([(_address(memory), len(memory), 0, "")], "DRAM")


def _address(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


@contextmanager
def _as_os_error() -> Iterator[None]:
    """NIXL's errors share no base class."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(f"NIXL raised {error!r}") from None
