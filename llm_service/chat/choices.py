"""The engine's tokens, as the text of each choice of a request."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from llm_service.api.errors import ApiError
from llm_service.api.schema import Body
from llm_service.chat.splitter import Parts, Splitter, unfinished
from llm_service.front.service import LanguageService, Tally
from processors.layout import Prompt
from processors.text.tokenizer import Tokenizer
from protocol.generation import Logprob, Output, Progress, Sampling


class StopStrings:
    """Cuts a text, fed in pieces, before the first stop string to end. What may begin one is held back."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def feed(self, piece: str) -> str:
        text = self._held + piece
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
        cut = unfinished(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


@dataclass(slots=True)
class Delta:
    """What a choice has gained. The ids and logprobs cover every generated token, whether or not it shows as text."""

    choice: "Choice"
    parts: Parts
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str | None


class Choice:
    """One continuation of one prompt. Its text grows by whole characters."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        sampling: Sampling,
        stops: list[str],
        tokenizer: Tokenizer,
        splitter: Splitter | None = None,
    ) -> None:
        self.index, self.prompt, self.sampling = index, prompt, sampling
        self.progress: Progress | None = None
        self.tally = Tally()
        self.num_tokens = self.num_reasoning_tokens = 0
        self._vocabulary, self._splitter = tokenizer.vocabulary, splitter
        self._marks = splitter.marks if splitter else {}
        self._silent_ids = tokenizer.special_ids.difference(self._marks) | sampling.stop_token_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for mark in self._marks.values():
            stops = stops + [stop.replace(mark[1:], mark) for stop in stops if mark[1:] in stop]
        self._stops = StopStrings(stops) if stops else None

    def advance(self, output: Output) -> Delta:
        if output.error is not None:
            raise ApiError(500, output.error)
        self.progress = self.progress or output.progress
        parts, count, splitter = Parts(), 0, self._splitter
        for token_id in output.token_ids:
            count += 1
            self.num_reasoning_tokens += splitter is not None and splitter.stage == "reasoning"
            if token_id not in self._silent_ids:
                mark = self._marks.get(token_id, "")
                data = b"" if mark else self._vocabulary.get(token_id, b"")
                self._write(self._utf8.decode(data, final=bool(mark)) + mark, parts)
                if self._is_cut():
                    break
        self.num_tokens += count
        finish_reason: str | None = output.finish_reason
        if finish_reason or self._is_cut():
            self._write("" if self._is_cut() else self._utf8.decode(b"", final=True), parts, final=True)
            if self._is_cut() or finish_reason == "stop":
                finish_reason = "tool_calls" if splitter and splitter.num_calls else "stop"
        return Delta(self, parts, output.token_ids[:count], (output.logprobs or [])[:count], finish_reason)

    def _write(self, text: str, parts: Parts, final: bool = False) -> None:
        if stops := self._stops:
            text = stops.feed(text) + (stops.flush() if final else "")
        if self._splitter:
            self._splitter.feed(text, parts, final)
        else:
            parts.content += text

    def _is_cut(self) -> bool:
        """Whether the choice has ended, whatever the engine would write next."""
        return bool((self._stops and self._stops.found) or (self._splitter and self._splitter.stage == "done"))


class Generation:
    """All the choices of a request: `n` for each prompt, in prompt order."""

    def __init__(
        self,
        service: LanguageService,
        tokenizer: Tokenizer,
        request_id: str,
        body: Body,
        prompts: list[tuple[Prompt, Sampling]],
        tally: Tally,
        new_splitter: Callable[[], Splitter | None] = lambda: None,
    ) -> None:
        self._service, self._body = service, body
        self.request_id, self.tally = request_id, tally
        stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
        self.choices = [
            Choice(i * body.n + j, prompt, _reseeded(sampling, j), stops, tokenizer, new_splitter())
            for i, (prompt, sampling) in enumerate(prompts)
            for j in range(body.n)
        ]
        self.leaders = self.choices[:: body.n]  # the first choice of each prompt
        for choice in self.leaders:
            choice.tally.timings_ms.update(tally.timings_ms)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing the generator aborts every unfinished choice."""
        return self._run(self.choices[0]) if len(self.choices) == 1 else self._merge()

    async def _run(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        name = f"{self.request_id}-{choice.index}" if choice.index else self.request_id
        outputs = self._service.generate(
            name, choice.prompt, choice.sampling, choice.tally, self._body.cache_salt, is_first=not choice.index
        )
        async with aclosing(outputs):
            async for output in outputs:
                if (delta := choice.advance(output)).finish_reason:
                    break
                yield delta
            else:
                raise ApiError(500, "The engine ended this request without a reason.")
        self._account(choice)  # after the close, so that its tally is complete
        yield delta

    def _account(self, choice: Choice) -> None:
        """Units count once over all choices. Choices overlap in time, so the timings follow the last one to end."""
        for key, origin in choice.tally.origins.items():
            self.tally.count(key, origin)
        self.tally.timings_ms = dict(choice.tally.timings_ms)
        if (leader := self.leaders[choice.index // self._body.n]) is not choice:  # it waited for its leader's prefill
            for stage, ms in leader.tally.timings_ms.items():
                self.tally.timings_ms[stage] += ms if stage != "decode" else 0

    async def _merge(self) -> AsyncGenerator[Delta, None]:
        queue: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        async def pump(choice: Choice) -> None:
            try:
                async with aclosing(self._run(choice)) as deltas:
                    async for delta in deltas:
                        queue.put_nowait(delta)
            except Exception as error:
                queue.put_nowait(error)

        tasks = {choice.index: asyncio.create_task(pump(choice)) for choice in self.leaders}
        num_unfinished, n = len(self.choices), self._body.n
        try:
            while num_unfinished:
                if isinstance(delta := await queue.get(), Exception):
                    raise delta
                # The other choices of a prompt start once it is prefilled, and so find it in the prefix cache.
                index = delta.choice.index
                if n > 1 and index % n == 0 and index + 1 not in tasks:
                    tasks |= {c.index: asyncio.create_task(pump(c)) for c in self.choices[index + 1 : index + n]}
                num_unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.wait(tasks.values())


def _reseeded(sampling: Sampling, place: int) -> Sampling:
    # A large odd stride keeps the choices of neighbouring seeds apart.
    return msgspec.structs.replace(sampling, seed=(sampling.seed + place * 0x9E3779B97F4A7C15) % 2**63)
