"""An HTTP connection that is dropped once its client has stopped reading."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from llm_service.api import gate


class Connection(H11Protocol):
    """A write that nobody reads never returns, and closing politely would wait for it too.

    The parser is h11 even where httptools is installed, which would keep a header of any length.
    """

    _check: asyncio.TimerHandle | None = None  # set while the write buffer is full

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, error: Any) -> None:
        self._stop_watching()
        super().connection_lost(error)

    def drop_if_unread(self) -> None:
        if self._check:
            self.transport.abort()

    def _watch(self) -> None:
        num_unsent = self.transport.get_write_buffer_size()
        self._check = self.loop.call_later(gate.STALL_SECONDS, self._drop_unless_below, num_unsent)

    def _drop_unless_below(self, num_unsent: int) -> None:
        if self.transport.get_write_buffer_size() < num_unsent:
            self._watch()
        else:
            self.transport.abort()

    def _stop_watching(self) -> None:
        if self._check:
            self._check.cancel()
            self._check = None
