"""Waiting for work on a thread, for several works at once, and timing the wait."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from llm_service.front.tally import Tally

T = TypeVar("T")


async def on(threads: ThreadPoolExecutor, call: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, call, *arguments)


async def together(works: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@contextmanager
def timed(tally: Tally, stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    tally.timings_ms[stage] += (time.perf_counter() - start) * 1000
