"""A request's media parts: fetched, planned and, for a model that cannot hear, transcribed."""

from collections import Counter
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from llm_service.chat.request import ChatRequest
from llm_service.chat.settings import ChatSettings
from llm_service.chat.waiting import on, timed, together
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Layout, Work
from processors.media.fetch import Allowance, Fetcher, decode_base64
from processors.media.frames import join_frames
from processors.options import MediaOptions
from processors.text.prompt import media_parts
from processors.text.template import Message
from protocol.errors import RequestError
from protocol.units import MediaError, Modality

T = TypeVar("T")

_FRAMES_AT_ONCE = 16  # downloads, so that one video leaves connections for other requests


@dataclass(frozen=True)
class _Part:
    name: str  # for error messages: "messages[0].content[1]"
    modality: Modality
    fields: Message


class Media:
    def __init__(self, service: LanguageService, max_parts: int, settings: ChatSettings) -> None:
        self._service = service
        self._max_parts = max_parts
        self._settings = settings
        self._fetcher = Fetcher(service.limits)
        self._threads = ThreadPoolExecutor(8, "plan")  # apart from the tokenizer's, since a long video is slow to demux

    async def close(self) -> None:
        await self._fetcher.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def plan(
        self, request_id: str, body: ChatRequest, messages: list[Message], tally: Tally
    ) -> tuple[list[Layout], list[str]]:
        """The layouts of the parts that stay media, and the transcripts that replace the others in `messages`."""
        parts = [_Part(*found) for found in media_parts(messages)]
        if not parts:
            return [], []
        self._check(parts)
        allowance = Allowance(self._service.limits, lambda size: self._service.admission.add(request_id, size))
        with timed(tally, "fetch"):
            files = await together(_about(part.name, self._fetch(part.fields, allowance)) for part in parts)
        with timed(tally, "plan"):
            plans = await together(
                _about(part.name, on(self._threads, self._plan, part, data, body, allowance))
                for part, data in zip(parts, files, strict=True)
            )
        layouts = []
        spoken = []
        for part, plan in zip(parts, plans, strict=True):
            if isinstance(plan, Layout):
                layouts.append(plan)
                tally.notes += [f"{part.name}: {note}" for note in plan.notes]
            else:
                spoken.append((part, plan))
        with timed(tally, "encode_wait"):
            transcripts = await together(self._transcribe(request_id, windows, tally) for _, windows in spoken)
        for (part, _), transcript in zip(spoken, transcripts, strict=True):
            part.fields.update(type="text", text=f'\nAudio transcript: "{transcript}"\n')
        return layouts, transcripts

    async def plan_speech(self, name: str, data: bytes, cache_salt: str, language: str | None) -> list[Work]:
        """The windows of a recording that is to be transcribed and no more."""
        return await _about(name, on(self._threads, self._windows, name, data, cache_salt, language))

    def _check(self, parts: list[_Part]) -> None:
        if len(parts) > self._max_parts:
            message = f"{len(parts)} media parts are over the limit of {self._max_parts} (--max-media-parts)."
            raise RequestError(message, "messages")
        processor = self._service.processor
        taken = ["text", *processor.markers, *(["audio"] if processor.transcribes else [])]
        counts = Counter[str]()
        for part in parts:
            if part.modality not in taken:
                message = f"{part.name}: this model takes no {part.modality}. It takes {', '.join(taken)}."
                raise RequestError(message, part.name)
            counts[part.modality] += 1
            if counts[part.modality] > (most := self._settings.media_limits.get(part.modality, self._max_parts)):
                message = f"{part.name}: a request may have {most} {part.modality} parts (--limit-mm-per-prompt)."
                raise RequestError(message, part.name)

    async def _fetch(self, part: Message, allowance: Allowance) -> bytes:
        link = part[part["type"]]
        if isinstance(link, list):
            return await self._fetch_frames(link, allowance)
        if part["type"] != "input_audio":
            return await self._fetcher.fetch(link if isinstance(link, str) else link["url"], allowance)
        if link["data"][:5].lower() == "data:" or link["data"].startswith(("http://", "https://")):
            return await self._fetcher.fetch(link["data"], allowance)
        return await on(self._threads, decode_base64, link["data"])

    async def _fetch_frames(self, urls: list[str], allowance: Allowance) -> bytes:
        if len(urls) > (most := self._service.limits.max_video_frames):
            raise MediaError(f"The frames are over the limit of {most} (--max-video-frames).")
        frames: list[bytes] = []
        for start in range(0, len(urls), _FRAMES_AT_ONCE):
            frames += await together(self._fetcher.fetch(url, allowance) for url in urls[start:][:_FRAMES_AT_ONCE])
        return await on(self._threads, join_frames, frames)

    def _plan(self, part: _Part, data: bytes, body: ChatRequest, allowance: Allowance) -> Layout | list[Work]:
        processor = self._service.processor
        if part.modality not in processor.markers:
            windows = self._windows(part.name, data, body.cache_salt)
            allowance.take(sum(len(window.source) for window in windows))
            return windows
        layout = processor.plan(part.modality, data, self._options(part.fields, body), body.cache_salt)
        allowance.take(sum(len(source) for source in layout.sources.values() if source is not data))
        return layout

    def _options(self, part: Message, body: ChatRequest) -> MediaOptions:
        """The part's over the request's, and those over the server's."""
        server = msgspec.structs.asdict(self._settings.processor_kwargs)
        request = msgspec.structs.asdict(body.mm_processor_kwargs)
        given: Message = {}
        for layer in (server, request, part):
            given |= {name: layer[name] for name in request if layer.get(name) is not None}
        link = part[part["type"]]
        if isinstance(link, dict) and (detail := link.get("detail")):
            given["detail"] = "high" if detail == "original" else detail
        return MediaOptions(**given)

    def _windows(self, name: str, data: bytes, cache_salt: str, language: str | None = None) -> list[Work]:
        windows = self._service.processor.plan_speech(data, cache_salt, language)
        return [Work(unit, source, name) for unit, source in windows]

    async def _transcribe(self, request_id: str, windows: list[Work], tally: Tally) -> str:
        texts = await together(_about(w.part, self._service.transcribe(request_id, w, tally)) for w in windows)
        return " ".join(filter(None, map(str.strip, texts)))


async def _about(name: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except MediaError as error:
        raise RequestError(f"{name}: {error}", name) from None
