"""The readers of clips that have been begun, so that a clip's next unit goes on where the last one stopped."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from processors.media.clip import ClipReader


class OpenClips:
    """The limits are on idle readers. Forgetting one that a thread is using would free nothing."""

    def __init__(self, max_idle: int, max_idle_bytes: int) -> None:
        self._max_idle = max_idle
        self._max_idle_bytes = max_idle_bytes
        self._lock = threading.Lock()
        self._readers: dict[bytes, ClipReader] = {}
        self._num_users = Counter[bytes]()
        self._idle_bytes: dict[bytes, int] = {}  # the longest idle first

    @contextmanager
    def reading(self, name: bytes, open_reader: Callable[[], ClipReader]) -> Iterator[ClipReader]:
        reader = self._readers.get(name) or open_reader()
        with self._lock:
            reader = self._readers.setdefault(name, reader)
            self._num_users[name] += 1
            self._idle_bytes.pop(name, None)
        try:
            yield reader
        finally:
            with self._lock:
                self._num_users[name] -= 1
                if not self._num_users[name]:
                    self._set_idle(name)

    def _set_idle(self, name: bytes) -> None:
        del self._num_users[name]
        self._idle_bytes[name] = self._readers[name].num_bytes
        while len(self._idle_bytes) > self._max_idle or sum(self._idle_bytes.values()) > self._max_idle_bytes:
            oldest = next(iter(self._idle_bytes))
            del self._idle_bytes[oldest]
            del self._readers[oldest]
