"""OpenAI's transcription route, served by the encoders' Whisper."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Literal

from fastapi import Request, Response
from msgspec import Meta, Struct
from starlette.datastructures import FormData, UploadFile

from llm_service.api.decoding import Json, convert
from llm_service.api.door import Door
from llm_service.api.errors import ApiError
from llm_service.api.exchange import Exchange
from llm_service.api.fields import unsupported
from llm_service.api.visit import Answer, visit_of
from llm_service.chat.service import ChatService, Segment
from llm_service.front.tally import Tally
from protocol.errors import RequestError

_BOOKKEEPING = ("chunking_strategy", "seed", "user", "stream_include_usage", "stream_continuous_usage_stats")
# Whisper decodes greedily and unprompted, and knows times only by its windows. These patterns ask for no more.
_ZERO = r"0(\.0*)?"
_ONE = r"1(\.0*)?"
_NEUTRAL = {
    "timestamp_granularities": "segment",
    "use_beam_search": "[Ff]alse",
    **dict.fromkeys(("temperature", "frequency_penalty", "presence_penalty"), _ZERO),
    **dict.fromkeys(("repetition_penalty", "n"), _ONE),
    **dict.fromkeys(("prompt", "hotwords", "include", "to_language", "known_speaker_names"), ""),
    **dict.fromkeys(("keywords", "languages", "max_completion_tokens", "vllm_xargs"), ""),
}


class TranscriptionForm(Struct):
    model: str | None = None
    language: Annotated[str, Meta(pattern=r"^[a-z]{2,3}$")] | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""


class TranscriptionRoutes:
    def __init__(self, chats: ChatService, door: Door, speech_model: str) -> None:
        self._chats = chats
        self._door = door
        self._speech_model = speech_model

    async def transcription(self, request: Request) -> Response:
        self._door.check_key(request)
        form = await self._door.read_form(request)
        try:
            fields, ignored = self._read_fields(form)
            if not isinstance(file := form.get("file"), UploadFile):
                raise RequestError("The form needs the recording as a file named file.", "file")
            data = await file.read()
        finally:
            await form.close()
        tally = Tally()
        request_id = visit_of(request.scope).request_id
        segments = self._chats.transcribe(
            request_id, data, tally, language=fields.language, cache_salt=fields.cache_salt
        )
        transcript = _Transcript(segments, fields, tally, ignored)

        async def prepare() -> Answer | Response:
            if fields.stream or fields.response_format.endswith("json"):
                return transcript
            return Response(await transcript.plain(), media_type="text/plain")

        return Exchange(prepare, fields.stream)

    def _read_fields(self, form: FormData) -> tuple[TranscriptionForm, list[str]]:
        given = {}
        ignored = []
        for key, value in form.multi_items():
            name = key.partition("[")[0]
            if (
                name == "file"
                or value == ""
                or name in _BOOKKEEPING
                or re.fullmatch(_NEUTRAL.get(name, ""), str(value))
            ):
                continue
            if name in TranscriptionForm.__struct_fields__:
                given[name] = value
            elif name in _NEUTRAL or self._door.options.strict_requests:
                raise unsupported(name)
            else:
                ignored.append(name[:100])
        fields = convert(given, TranscriptionForm)
        if fields.model:
            self._door.check_name(fields.model, self._speech_model, "whisper-1")
        return fields, ignored


class _Transcript:
    names_events = False
    ending = b"data: [DONE]\n\n"

    def __init__(
        self, segments: AsyncGenerator[Segment, None], form: TranscriptionForm, tally: Tally, ignored: list[str]
    ) -> None:
        self._segments = segments
        self._form = form
        self._tally = tally
        self._notes = {"ignored": ignored} if ignored else {}

    async def whole(self) -> Json:
        segments = await self._all()
        seconds = segments[-1].end_seconds if segments else 0.0
        reply: Json = {"text": _joined(segments), "usage": {"type": "duration", "seconds": seconds}}
        if self._form.response_format == "verbose_json":
            spoken = [segment for segment in segments if segment.text]
            reply |= {"task": "transcribe", "language": self._form.language or "", "duration": seconds}
            reply["segments"] = [
                {"id": number, "start": segment.start_seconds, "end": segment.end_seconds, "text": segment.text}
                for number, segment in enumerate(spoken)
            ]
        return reply | {"epd": {"units": self._tally.units, **self._notes}}

    async def plain(self) -> str:
        segments = await self._all()
        if self._form.response_format == "text":
            return _joined(segments) + "\n"
        is_srt = self._form.response_format == "srt"
        cues = [] if is_srt else ["WEBVTT\n"]
        for number, segment in enumerate((segment for segment in segments if segment.text), 1):
            times = f"{_clock(segment.start_seconds)} --> {_clock(segment.end_seconds)}"
            cues.append(f"{number}\n{times.replace('.', ',') if is_srt else times}\n{segment.text}\n")
        return "\n".join(cues)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        text = ""
        async with aclosing(self._segments) as segments:
            async for segment in segments:
                if segment.text:
                    piece = f" {segment.text}" if text else segment.text
                    text += piece
                    yield {"type": "transcript.text.delta", "delta": piece}
        yield {"type": "transcript.text.done", "text": text}

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    async def _all(self) -> list[Segment]:
        async with aclosing(self._segments) as segments:
            return [segment async for segment in segments]


def _joined(segments: list[Segment]) -> str:
    return " ".join(segment.text for segment in segments if segment.text)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
