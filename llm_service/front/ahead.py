"""Encodes uploads before any request needs them, so that the encoders' caches hold their units."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from llm_service.front.encoders.pool import Encoders
from processors.layout import Work

OWNER = "uploads"  # all of them together get one request's share of an encoder
_UNITS_AN_ENCODER = 4  # in flight for one upload: enough to keep a tower busy, and few to stand before a request's
_POLL_SECONDS = 0.02


class Ahead:
    """No unit is started while a request waits for one of its own."""

    def __init__(self, pool: Encoders, is_generating: Callable[[], bool]) -> None:
        self._pool = pool
        self._is_generating = is_generating
        self._num_live = 0

    @contextmanager
    def giving_way(self) -> Iterator[None]:
        """For as long as a request's unit is being encoded."""
        self._num_live += 1
        try:
            yield
        finally:
            self._num_live -= 1

    async def encode(self, works: Iterable[Work]) -> None:
        """Ends at the first failure, which it raises."""
        remaining = iter(works)

        async def encode_in_turn() -> None:
            for work in remaining:
                while self._must_wait():
                    await asyncio.sleep(_POLL_SECONDS)
                await self._pool.encode(work, OWNER)

        width = max(1, _UNITS_AN_ENCODER * self._pool.num_encoders)
        tasks = [asyncio.create_task(encode_in_turn()) for _ in range(width)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def _must_wait(self) -> bool:
        """With no encoder connected, the work would also slow the language model, whose machine it shares."""
        return self._num_live > 0 or (not self._pool.num_encoders and self._is_generating())
