"""A request's media parts: fetched, planned and, for a model that cannot hear, transcribed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec

from llm_service.chat.conversation import ProcessorKwargs
from llm_service.chat.request import ChatRequest
from llm_service.chat.settings import ChatSettings
from llm_service.chat.waiting import on, timed, together
from llm_service.front.files import FileGone, FileStore, StoredFile
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Layout, Work
from processors.media.fetch import Allowance, Fetcher, decode_base64
from processors.media.frames import join_frames
from processors.media.kinds import Kind, find_kind
from processors.media.recipes import decoded_sound_bytes
from processors.options import MediaOptions
from processors.text.prompt import media_parts
from processors.text.template import Message
from protocol.errors import RequestError
from protocol.units import MediaError, Modality

T = TypeVar("T")
File = bytes | StoredFile

_THREADS_A_REQUEST = 2
_FRAMES_AT_ONCE = 16  # downloads, so that one video leaves connections for other requests


@dataclass
class _Part:
    name: str  # for error messages: "messages[0].content[1]"
    fields: Message  # the part in its message, which planning may rewrite
    kind: Kind | None  # None for a file, until its bytes tell
    link: Any  # a URL, a list of them, or an object that holds one


class Media:
    def __init__(self, service: LanguageService, max_parts: int, settings: ChatSettings) -> None:
        self.files = FileStore(settings.file_cache_bytes, settings.file_expiry_seconds, settings.file_cache_dir)
        self._service = service
        self._max_parts = max_parts
        self._settings = settings
        self._fetcher = Fetcher(service.limits)
        # Of stored files, for as long as the processor keeps them. They spare reading and hashing a file at every turn.
        self._layouts = WeakValueDictionary[Hashable, Layout]()
        self._threads = ThreadPoolExecutor(8, "plan")  # apart from the tokenizer's, since a long video is slow to demux

    async def close(self) -> None:
        await self._fetcher.close()
        self.files.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def plan(
        self, request_id: str, body: ChatRequest, messages: list[Message], tally: Tally
    ) -> tuple[list[Layout], list[str]]:
        """The layouts of the parts that stay media, and the transcripts that replace the others in `messages`."""
        parts = [
            _Part(name, fields, None if fields["type"] == "file" else modality, fields[fields["type"]])
            for name, modality, fields in media_parts(messages)
        ]
        if not parts:
            return [], []
        self._check(parts)
        allowance = Allowance(self._service.limits, lambda size: self._service.admission.add(request_id, size))
        with timed(tally, "fetch"):
            files = await together(_about(part.name, self._get(part, body.cache_salt, allowance)) for part in parts)
        with timed(tally, "plan"):
            if unknown := [(part, file) for part, file in zip(parts, files, strict=True) if part.kind is None]:
                await self._in_turns(self._identify, unknown)
                self._check(parts)
            plan_part = partial(self._plan_part, body=body, allowance=allowance)
            plans = await self._in_turns(plan_part, zip(parts, files, strict=True))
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

    async def plan_upload(self, file: StoredFile, cache_salt: str) -> list[Work]:
        """The units that a request with no options of its own would need, in order."""

        def plan() -> list[Work]:
            options = self._options(ProcessorKwargs())
            planned = self._plan(file.id, self._kind_of(file), file, options, cache_salt)
            if isinstance(planned, list):
                return planned
            units = {rows.unit.key: rows.unit for rows in planned.rows()}
            return [Work(unit, planned.sources[unit.source], file.id) for unit in units.values()]

        return await on(self._threads, plan)

    def _check(self, parts: list[_Part]) -> None:
        if len(parts) > self._max_parts:
            message = f"{len(parts)} media parts are over the limit of {self._max_parts} (--max-media-parts)."
            raise RequestError(message, "messages")
        processor = self._service.processor
        taken = ["text", *processor.markers, *(["audio"] if processor.transcribes else [])]
        counts = Counter[str]()
        for part in parts:
            if part.kind is None:
                continue
            modality = _modality_of(part.kind)
            if modality not in taken:
                message = f"{part.name}: this model takes no {part.kind}. It takes {', '.join(taken)}."
                raise RequestError(message, part.name)
            counts[modality] += 1
            if counts[modality] > (most := self._settings.media_limits.get(modality, self._max_parts)):
                message = f"{part.name}: a request may have {most} {modality} parts (--limit-mm-per-prompt)."
                raise RequestError(message, part.name)

    async def _get(self, part: _Part, cache_salt: str, allowance: Allowance) -> File:
        """The part's own data, which is kept if it has a uuid, or the file that was kept earlier."""
        given = _given_in(part.link)
        uuid = part.fields.get("uuid")
        if isinstance(part.link, dict) and (file_id := part.link.get("file_id")):
            file = await on(self._threads, self.files.find_upload, file_id)
        elif uuid and not given:
            file = await on(self._threads, self.files.find_under_uuid, uuid, cache_salt)
        else:
            data = await self._fetch(given, allowance, may_be_base64=part.fields["type"] in ("input_audio", "file"))
            if uuid:
                await on(self._threads, self.files.add_under_uuid, data, uuid, cache_salt)
            return data
        allowance.take(file.num_bytes)
        return file

    async def _fetch(self, given: str | list[str], allowance: Allowance, *, may_be_base64: bool) -> bytes:
        if isinstance(given, list):
            return await self._fetch_frames(given, allowance)
        if may_be_base64 and ":" not in given[:16]:
            data = await on(self._threads, decode_base64, given)
            allowance.take(len(data))
            return data
        return await self._fetcher.fetch(given, allowance)

    async def _fetch_frames(self, urls: list[str], allowance: Allowance) -> bytes:
        if len(urls) > (most := self._service.limits.max_video_frames):
            raise MediaError(f"The frames are over the limit of {most} (--max-video-frames).")
        frames: list[bytes] = []
        for start in range(0, len(urls), _FRAMES_AT_ONCE):
            frames += await together(self._fetcher.fetch(url, allowance) for url in urls[start:][:_FRAMES_AT_ONCE])
        return await on(self._threads, join_frames, frames)

    async def _in_turns(self, work: Callable[[_Part, File], T], parts: Iterable[tuple[_Part, File]]) -> list[T]:
        """On a few of the threads, so that one request's many videos leave the others free."""
        turns = asyncio.Semaphore(_THREADS_A_REQUEST)

        async def in_turn(part: _Part, file: File) -> T:
            async with turns:
                return await _about(part.name, on(self._threads, work, part, file))

        return await together(in_turn(part, file) for part, file in parts)

    def _identify(self, part: _Part, file: File) -> None:
        """Makes a file part one of its kind, so that the template writes the right marker."""
        part.kind = self._kind_of(file)
        part.fields["type"] = f"{_modality_of(part.kind)}_url"

    def _plan_part(self, part: _Part, file: File, body: ChatRequest, allowance: Allowance) -> Layout | list[Work]:
        assert part.kind
        detail = part.link.get("detail") if isinstance(part.link, dict) else None
        options = self._options(body.mm_processor_kwargs, part.fields, detail)
        plan = self._plan(part.name, part.kind, file, options, body.cache_salt)
        if isinstance(plan, list):
            allowance.take(decoded_sound_bytes(window.unit for window in plan))
        elif part.kind in ("video", "audio"):  # the source of any other is the file, which was counted
            units = [rows.unit for rows in plan.rows()]
            clips = {unit.source for unit in units if unit.tower == "vision"}
            allowance.take(sum(len(plan.sources[name]) for name in clips) + decoded_sound_bytes(units))
        return plan

    def _plan(self, name: str, kind: Kind, file: File, options: MediaOptions, cache_salt: str) -> Layout | list[Work]:
        processor = self._service.processor
        if kind == "audio" and kind not in processor.markers:
            return self._windows(name, self._read(file), cache_salt)
        plan = processor.plan_document if kind == "document" else partial(processor.plan, kind)
        if not isinstance(file, StoredFile):
            return plan(file, options, cache_salt)
        key = (file.blob, kind, options, cache_salt)
        layout = self._layouts.get(key) or plan(self.files.read(file), options, cache_salt)
        self._layouts[key] = layout
        return layout

    def _read(self, file: File) -> bytes:
        return self.files.read(file) if isinstance(file, StoredFile) else file

    def _kind_of(self, file: File) -> Kind:
        if not isinstance(file, StoredFile):
            return find_kind(file)
        file.kind = file.kind or find_kind(self.files.read(file))
        return file.kind

    def _options(self, shared: ProcessorKwargs, part: Message | None = None, detail: str | None = None) -> MediaOptions:
        """The part's over the request's, and those over the server's."""
        server = msgspec.structs.asdict(self._settings.processor_kwargs)
        request = msgspec.structs.asdict(shared)
        given: dict[str, Any] = {}
        for layer in (server, request, part or {}):
            given |= {name: layer[name] for name in request if layer.get(name) is not None}
        if detail:
            given["detail"] = "high" if detail == "original" else detail
        return MediaOptions(**given)

    def _windows(self, name: str, data: bytes, cache_salt: str, language: str | None = None) -> list[Work]:
        windows = self._service.processor.plan_speech(data, cache_salt, language)
        return [Work(unit, source, name) for unit, source in windows]

    async def _transcribe(self, request_id: str, windows: list[Work], tally: Tally) -> str:
        texts = await together(_about(w.part, self._service.transcribe(request_id, w, tally)) for w in windows)
        return " ".join(filter(None, map(str.strip, texts)))


def _given_in(link: Any) -> str | list[str]:
    """The URL, the frames' URLs or the base64 that a part holds. It is empty if the part only names earlier media."""
    if not isinstance(link, dict):
        return link
    return link.get("url") or link.get("data") or link.get("file_data") or link.get("file_url") or ""


def _modality_of(kind: Kind) -> Modality:
    return "image" if kind == "document" else kind


async def _about(name: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except MediaError as error:
        raise RequestError(f"{name}: {error}", name) from None
    except FileGone as error:
        raise FileGone(f"{name}: {error}", name) from None
