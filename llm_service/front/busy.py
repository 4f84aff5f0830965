"""Counts the seconds in which a worker has any job."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class BusyClock:
    def __init__(self, count: Callable[[float], None]) -> None:
        """`count` gets the seconds whenever a job starts or ends."""
        self._count = count
        self._num_jobs = 0
        self._counted_at = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        self._change(+1)
        try:
            yield
        finally:
            self._change(-1)

    def _change(self, num_jobs: int) -> None:
        now = time.monotonic()
        if self._num_jobs:
            self._count(now - self._counted_at)
        self._counted_at = now
        self._num_jobs += num_jobs
