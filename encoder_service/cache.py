"""Finished units by key."""

import threading
from collections import OrderedDict

from protocol.transport.memory import unshare

_ENTRY_BYTES = 512  # the key and the objects around an entry, so that empty transcripts are bounded too


class EmbeddingCache:
    """Bounded in bytes; the least recently used goes first. An evicted result lives on for whoever still holds it."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self.max_bytes = max_bytes
        self._entries: OrderedDict[bytes, memoryview] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: bytes) -> memoryview | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, data: memoryview) -> None:
        with self._lock:
            if key in self._entries or data.nbytes + _ENTRY_BYTES > self.max_bytes:
                return
            self._entries[key] = data
            self.num_bytes += data.nbytes + _ENTRY_BYTES
            while self.num_bytes > self.max_bytes:
                self.num_bytes -= self._entries.popitem(last=False)[1].nbytes + _ENTRY_BYTES

    def settle(self, key: bytes) -> None:
        """Moves an entry out of shared memory, so that the next result can have that. Call once it is on its way."""
        if (data := self._entries.get(key)) is None:
            return
        private = unshare(data)
        with self._lock:
            if key in self._entries:
                self._entries[key] = private
