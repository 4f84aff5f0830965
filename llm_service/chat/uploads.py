"""An upload's life: stored, planned, encoded ahead of its question, and deleted."""

import asyncio
import logging
from functools import partial

from llm_service.chat.media import Media
from llm_service.front.files import StoredFile
from llm_service.front.service import LanguageService
from processors.layout import Work
from protocol.errors import RequestError, Unavailable
from protocol.units import MediaError

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 2  # that are being encoded, and so held in memory
_MOST_WAITING = 1024  # for their turn. Any more are left to their questions


class Uploads:
    def __init__(self, service: LanguageService, media: Media) -> None:
        self.store = media.files
        self._service = service
        self._media = media
        self._turns = asyncio.Semaphore(_FILES_AT_ONCE)
        self._encoding: dict[str, asyncio.Task[None]] = {}  # by file id

    def check_size(self, num_bytes: int) -> None:
        try:
            self._service.limits.check_file_size(num_bytes)
        except MediaError as error:
            raise RequestError(str(error), "file") from None
        self.store.check_size(num_bytes)

    async def add(
        self, data: bytes, cache_salt: str, *, filename: str, purpose: str, seconds: float | None = None
    ) -> StoredFile:
        """A file that cannot be planned is kept with its `fault`: a request's own options may still make it fit."""
        if not data:
            raise RequestError("The file is empty.", "file")
        self.check_size(len(data))
        store = partial(self.store.add, data, cache_salt, filename=filename, purpose=purpose, seconds=seconds)
        file = await asyncio.to_thread(store)
        try:
            await self._media.plan_upload(file, cache_salt)
        except MediaError as error:
            file.fault = str(error)
        await asyncio.to_thread(self.store.save_findings, file)
        if not file.fault and len(self._encoding) < _MOST_WAITING:
            self._encoding[file.id] = asyncio.create_task(self._encode(file, cache_salt))
            self._encoding[file.id].add_done_callback(lambda _: self._encoding.pop(file.id))
        return file

    async def delete(self, file_id: str) -> None:
        if encoding := self._encoding.get(file_id):
            encoding.cancel()
        await asyncio.to_thread(self.store.delete, file_id)

    def close(self) -> None:
        for encoding in self._encoding.values():
            encoding.cancel()

    async def _encode(self, file: StoredFile, cache_salt: str) -> None:
        """A failure is left for the request that needs the file, which tries again and is told the cause."""
        async with self._turns:
            try:
                works = await self._media.plan_upload(file, cache_salt)
                if self._fits(works):
                    await self._service.ahead.encode(works)
            except (MediaError, RequestError, Unavailable) as error:
                log.debug("An upload was not encoded ahead: %s", error)

    def _fits(self, works: list[Work]) -> bool:
        return sum(work.unit.num_rows for work in works) <= self._service.max_model_len
