"""Response bodies and stream chunks. A whole answer is written as one delta that holds everything."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from llm_service.api.schema import Body, CompletionBody
from llm_service.chat.choices import Delta, Generation
from llm_service.chat.splitter import Call, Parts
from processors.text.tokenizer import Tokenizer
from protocol.generation import Logprob

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity


class Reply(ABC):
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, body: Body, model: str, tokenizer: Tokenizer, notes: Json) -> None:
        self._generation, self._body, self._tokenizer = generation, body, tokenizer
        self._notes = notes  # added to the `epd` block
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": generation.request_id, "object": kind, "created": int(time.time()), "model": model}
        self._offsets: dict[int, int] = {}  # characters written so far, for each choice that has begun

    async def whole(self) -> Json:
        totals = [Delta(choice, Parts(), [], [], None) for choice in self._generation.choices]
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                total = totals[delta.choice.index]
                total.parts.extend(delta.parts)
                total.token_ids += delta.token_ids
                total.logprobs += delta.logprobs
                total.finish_reason = delta.finish_reason
        choices = [self._choice(total) for total in totals]
        return {**self._head, "choices": choices, "usage": self._usage(), "epd": self._epd(), **self._prompt_ids()}

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """One chunk for each step of a choice, even one with no text yet, so that clients can time tokens."""
        options = self._body.stream_options
        head = self._head | ({"usage": None} if options.include_usage else {})
        opening, num_unfinished = self._prompt_ids(), len(self._generation.choices)
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                chunk = {**head, "choices": [self._choice(delta)], **opening}
                opening = {}
                num_unfinished -= delta.finish_reason is not None
                if options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                if not num_unfinished and not options.include_usage:
                    chunk["epd"] = self._epd()
                yield chunk
        if options.include_usage:
            yield {**head, "choices": [], "usage": self._usage(), "epd": self._epd()}

    @abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json:
        """The fields of a choice in which the two routes differ."""

    def _choice(self, delta: Delta) -> Json:
        index = delta.choice.index
        if first := index not in self._offsets:
            self._offsets[index] = 0
        choice = {"index": index, **self._content(delta, first), "finish_reason": delta.finish_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _prompt_ids(self) -> Json:
        leaders = self._generation.leaders
        wanted = self._body.return_token_ids and len(leaders) == 1
        return {"prompt_token_ids": leaders[0].prompt.token_ids} if wanted else {}

    def _usage(self) -> Json:
        leaders = self._generation.leaders
        num_prompt = sum(len(choice.prompt.token_ids) for choice in leaders)
        num_generated = sum(choice.num_tokens for choice in self._generation.choices)
        num_reasoning = sum(choice.num_reasoning_tokens for choice in self._generation.choices)
        details = {"cached_tokens": sum(choice.progress.num_cached_tokens for choice in leaders if choice.progress)}
        for modality in ("image", "video", "audio"):
            details[f"{modality}_tokens"] = sum(choice.prompt.num_media_tokens.get(modality, 0) for choice in leaders)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_generated,
            "total_tokens": num_prompt + num_generated,
            "prompt_tokens_details": details,
            "completion_tokens_details": {"reasoning_tokens": num_reasoning},
        }

    def _epd(self) -> Json:
        tally = self._generation.tally
        timings = {stage: round(ms, 2) for stage, ms in tally.timings_ms.items()}
        return {"units": tally.units, "timings_ms": timings, **self._notes}

    def _spell(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta, first: bool) -> Json:
        parts = delta.parts
        message: Json = {"role": "assistant"} if first else {}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(call) for call in parts.calls]
        # Some clients take any content in a stream, even an empty one, for the end of the reasoning.
        absent = parts.calls or (parts.reasoning and self._body.stream)
        message["content"] = parts.content or (None if absent else "")
        logprobs = None
        if delta.choice.sampling.logprobs is not None:
            entries = [
                self._entry(token_id, logprob.value) | {"top_logprobs": [self._entry(*pair) for pair in logprob.top]}
                for token_id, logprob in zip(delta.token_ids, delta.logprobs, strict=True)
            ]
            logprobs = {"content": entries}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _call(self, call: Call) -> Json:
        place = {"index": call.index} if self._body.stream else {}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _entry(self, token_id: int, value: float) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._spell(token_id), "logprob": max(_IMPOSSIBLE, value), "bytes": data}


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"
    _body: CompletionBody

    def _content(self, delta: Delta, first: bool) -> Json:
        choice = delta.choice
        echoed = choice.prompt.token_ids if first and self._body.echo else []
        content: Json = {"text": self._tokenizer.decode(echoed) + delta.parts.content, "logprobs": None}
        if choice.sampling.logprobs is not None:
            scores = choice.progress.prompt_logprobs if choice.progress else None
            # Nothing predicts a prompt's first token.
            logprobs: list[Logprob | None] = [None, *(scores or ())] if echoed else []
            content["logprobs"] = self._table(choice.index, echoed + delta.token_ids, [*logprobs, *delta.logprobs])
        if first and self._body.return_token_ids:
            content["prompt_token_ids"] = choice.prompt.token_ids
        return content

    def _table(self, index: int, token_ids: list[int], logprobs: list[Logprob | None]) -> Json:
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token_id, logprob in zip(token_ids, logprobs, strict=True):
            table["tokens"].append(self._spell(token_id))
            table["token_logprobs"].append(logprob and max(_IMPOSSIBLE, logprob.value))
            table["top_logprobs"].append(logprob and self._top([*logprob.top, (token_id, logprob.value)]))
            table["text_offset"].append(self._offsets[index])
            # Each UTF-8 character has exactly one byte that is not a continuation.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token_id))
        return table

    def _top(self, pairs: list[tuple[int, float]]) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, value in pairs:
            top.setdefault(self._spell(token_id), max(_IMPOSSIBLE, value))  # the likelier of two with one spelling
        return top
