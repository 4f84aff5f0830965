"""The engine's tokens, as the text of each choice of a request."""

import asyncio
import codecs
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

import msgspec

from llm_service.api.errors import ApiError
from llm_service.api.schema import Body
from llm_service.service import LanguageService, Tally
from processors.layout import Prompt
from processors.tokenizer import Tokenizer
from protocol.generation import Logprob, Output, Progress, Sampling


class StopStrings:
    """Cuts a text, fed in pieces, before the first stop string to end. What may begin one is held back."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self._longest = max(map(len, stops))
        self.found = False

    def feed(self, piece: str) -> str:
        text = self._held + piece
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self._held = True, ""
            return text[: min(matches)[1]]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        cut = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


@dataclass(slots=True)
class Delta:
    """What a choice has gained. The ids and logprobs cover every generated token, whether or not it shows as text."""

    choice: "Choice"
    text: str
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str | None


class Choice:
    """One continuation of one prompt. Its text grows by whole characters."""

    def __init__(self, index: int, prompt: Prompt, sampling: Sampling, stops: list[str], tokenizer: Tokenizer) -> None:
        self.index, self.prompt, self.sampling = index, prompt, sampling
        self.progress: Progress | None = None
        self.num_tokens = 0
        self._vocabulary = tokenizer.vocabulary
        self._silent_ids = tokenizer.special_ids | sampling.stop_token_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = StopStrings(stops) if stops else None

    def advance(self, output: Output) -> Delta:
        if output.error is not None:
            raise ApiError(500, output.error)
        self.progress = self.progress or output.progress
        text, count, stops = "", 0, self._stops
        for token_id in output.token_ids:
            count += 1
            if token_id not in self._silent_ids:
                piece = self._utf8.decode(self._vocabulary.get(token_id, b""))
                text += stops.feed(piece) if stops else piece
                if stops and stops.found:
                    break
        if output.finish_reason and not (stops and stops.found):
            rest = self._utf8.decode(b"", final=True)
            text += stops.feed(rest) + stops.flush() if stops else rest
        self.num_tokens += count
        finish_reason = "stop" if stops and stops.found else output.finish_reason
        return Delta(self, text, output.token_ids[:count], (output.logprobs or [])[:count], finish_reason)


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
    ) -> None:
        self._service, self._body = service, body
        self.request_id, self.tally = request_id, tally
        stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
        self.choices = [
            Choice(i * body.n + j, prompt, _reseeded(sampling, j), stops, tokenizer)
            for i, (prompt, sampling) in enumerate(prompts)
            for j in range(body.n)
        ]
        self.leaders = self.choices[:: body.n]  # the first choice of each prompt

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing the generator aborts every unfinished choice."""
        return self._run(self.choices[0]) if len(self.choices) == 1 else self._merge()

    async def _run(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        # Choices share their prompt's units, which must count once.
        name, tally = (f"{self.request_id}-{choice.index}", Tally()) if choice.index else (self.request_id, self.tally)
        outputs = self._service.generate(name, choice.prompt, choice.sampling, tally, self._body.cache_salt)
        async with aclosing(outputs):
            async for output in outputs:
                if (delta := choice.advance(output)).finish_reason:
                    break
                yield delta
            else:
                raise ApiError(500, "The engine ended this request without a reason.")
        yield delta  # after the close, so that the tally is complete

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
