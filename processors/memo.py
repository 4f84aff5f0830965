"""Recent results, shared between threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the values used last, within a count and a size. Threads that want the same value share one computation."""

    def __init__(self, max_items: int, max_bytes: int, weigh: Callable[[T], int]) -> None:
        self._max_items = max_items
        self._max_bytes = max_bytes
        self._weigh = weigh
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._pending: dict[Hashable, Future[T]] = {}
        self.num_bytes = 0

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        mine: Future[T] = Future()
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key][0]
            first = self._pending.setdefault(key, mine)
        if first is not mine:
            return first.result()
        try:
            value = compute()
            self._keep(key, value)
            mine.set_result(value)
            return value
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._pending[key]

    def _keep(self, key: Hashable, value: T) -> None:
        if (size := self._weigh(value)) > self._max_bytes:
            return
        with self._lock:
            self._kept[key] = (value, size)
            self.num_bytes += size
            while self.num_bytes > self._max_bytes or len(self._kept) > self._max_items:
                _, (_, oldest_size) = self._kept.popitem(last=False)
                self.num_bytes -= oldest_size
