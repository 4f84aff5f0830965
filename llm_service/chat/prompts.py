"""A request's prompts. Fetching, planning, transcribing and tokenising all happen off the event loop."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from llm_service.api.errors import ApiError
from llm_service.api.schema import ChatBody, CompletionBody
from llm_service.chat.answers import Form, Forms
from llm_service.front.service import LanguageService, Tally
from processors.layout import Layout, Prompt, Work
from processors.media.fetch import Allowance, Fetcher, decode_base64
from processors.options import MediaOptions
from processors.text.prompt import PromptBuilder, media_parts
from processors.text.template import Message
from protocol.errors import RequestError
from protocol.units import MediaError, Modality

T = TypeVar("T")


class Prompts:
    def __init__(self, service: LanguageService, max_media_parts: int) -> None:
        self._service, self._max_media_parts = service, max_media_parts
        self._builder = PromptBuilder(service.checkpoint, service.processor)
        self.tokenizer = self._builder.tokenizer
        self._forms = Forms(service.checkpoint.family.name, self._builder.dialect, self.tokenizer)
        self._longest_token = max(map(len, self.tokenizer.vocabulary.values()))
        self._fetcher = Fetcher(service.limits)
        # Two pools, so that a text request never queues behind the demuxing of a long video.
        self._text_threads = ThreadPoolExecutor(4, "tokenise")
        self._media_threads = ThreadPoolExecutor(8, "plan")

    async def close(self) -> None:
        await self._fetcher.close()
        for threads in (self._text_threads, self._media_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    async def completion(self, body: CompletionBody, tally: Tally) -> list[Prompt]:
        def tokenise(prompt: str | list[int]) -> Prompt:
            if not isinstance(prompt, str):
                return Prompt(prompt)
            self._check_size(len(prompt), "prompt")
            return Prompt(self.tokenizer.start_ids + self.tokenizer.encode(prompt))

        with _timed(tally, "plan"):
            return await _in(self._text_threads, lambda: [tokenise(prompt) for prompt in body.prompts()])

    async def chat(self, request_id: str, body: ChatBody, tally: Tally) -> tuple[Prompt, Form, list[str]]:
        """The prompt, the form of its answer, and the transcript of each recording that entered it as text."""
        messages: list[Message] = msgspec.to_builtins(body.messages)
        media = list(media_parts(messages))
        self._check_media(media)
        tools = msgspec.to_builtins(body.offered_tools())
        self._check_size(sum(map(_text_length, messages)) + len(repr((tools, body.chat_template_kwargs))), "messages")
        allowance = Allowance(self._service.limits, lambda size: self._service.admission.add(request_id, size))
        with _timed(tally, "fetch"):
            files = await _together(_about(name, self._fetch(part, allowance)) for name, _, part in media)
        with _timed(tally, "plan"):
            plans = await _together(
                _about(name, _in(self._media_threads, self._plan, name, modality, part, data, body, allowance))
                for (name, modality, part), data in zip(media, files, strict=True)
            )
        spoken = [(part, plan) for (_, _, part), plan in zip(media, plans, strict=True) if isinstance(plan, list)]
        with _timed(tally, "encode_wait"):
            transcripts = await _together(self._transcribe(request_id, windows, tally) for _, windows in spoken)
        for (part, _), transcript in zip(spoken, transcripts, strict=True):
            part.update(type="text", text=f'\nAudio transcript: "{transcript}"\n')
        layouts = [plan for plan in plans if isinstance(plan, Layout)]
        with _timed(tally, "plan"):
            prompt, form = await _in(self._text_threads, self._build, body, messages, layouts, tools)
        return prompt, form, transcripts

    def _build(self, body: ChatBody, messages: list[Message], layouts: list[Layout], tools: Any) -> tuple[Prompt, Form]:
        try:
            prompt = self._builder.build(messages, layouts, tools, body.chat_template_kwargs)
            return prompt, self._forms.choose(body, prompt.token_ids)
        except RecursionError:  # a call's arguments come as a string, which the limit on the body does not see into
            raise RequestError("A schema, or the arguments of a call, are nested too deeply.", "messages") from None

    def _check_media(self, media: list[tuple[str, Modality, Message]]) -> None:
        if len(media) > (most := self._max_media_parts):
            raise RequestError(
                f"{len(media)} media parts are over the limit of {most} (--max-media-parts).", "messages"
            )
        processor = self._service.processor
        taken = ["text", *processor.markers, *(["audio"] if processor.transcribes else [])]
        for name, modality, _ in media:
            if modality not in taken:
                raise RequestError(f"{name}: this model takes no {modality}. It takes {', '.join(taken)}.", name)

    def _check_size(self, num_characters: int, param: str) -> None:
        """Spares the tokenizer a text that could not fit even if every token were the longest."""
        if num_characters > (limit := self._service.max_model_len) * self._longest_token:
            message = f"This model's maximum context length is {limit} tokens: {num_characters} characters cannot fit."
            raise ApiError(400, message, param, "context_length_exceeded")

    async def _fetch(self, part: Message, allowance: Allowance) -> bytes:
        link = part[part["type"]]
        if part["type"] != "input_audio":
            return await self._fetcher.fetch(link if isinstance(link, str) else link["url"], allowance)
        if link["data"][:5].lower() == "data:":
            return await self._fetcher.fetch(link["data"], allowance)
        return await _in(self._media_threads, decode_base64, link["data"])

    def _plan(
        self, name: str, modality: Modality, part: Message, data: bytes, body: ChatBody, allowance: Allowance
    ) -> Layout | list[Work]:
        processor = self._service.processor
        if modality not in processor.markers:
            windows = [Work(unit, source, name) for unit, source in processor.plan_speech(data)]
            allowance.take(sum(len(window.source) for window in windows))
            return windows
        link = part[part["type"]]
        detail = link.get("detail") if isinstance(link, dict) else None
        shared = msgspec.structs.asdict(body.mm_processor_kwargs)
        given = {key: value for one in (shared, part) for key in shared if (value := one.get(key)) is not None}
        layout = processor.plan(modality, data, MediaOptions(detail=detail or "auto", **given))
        allowance.take(sum(len(source) for source in layout.sources.values() if source is not data))
        return layout

    async def _transcribe(self, request_id: str, windows: list[Work], tally: Tally) -> str:
        texts = await _together(_about(w.part, self._service.transcribe(request_id, w, tally)) for w in windows)
        return " ".join(filter(None, map(str.strip, texts)))


def _text_length(message: Message) -> int:
    content = message.get("content")
    texts = [part.get("text", "") for part in content] if isinstance(content, list) else []
    texts += [repr(call) for call in message.get("tool_calls", ())]
    return sum(len(text) for text in (*message.values(), *texts) if isinstance(text, str))


async def _in(threads: ThreadPoolExecutor, call: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(threads, call, *arguments)


async def _about(name: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except MediaError as error:
        raise RequestError(f"{name}: {error}", name) from None


async def _together(works: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


@contextmanager
def _timed(tally: Tally, stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    tally.timings_ms[stage] += (time.perf_counter() - start) * 1000
