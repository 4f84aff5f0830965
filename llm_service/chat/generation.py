"""All the choices of one request, run through the service and merged into one stream of deltas."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import msgspec

from llm_service.chat.choices import Choice, Delta
from llm_service.chat.errors import GenerationFailed
from llm_service.chat.request import MAX_CHOICES, Request
from llm_service.chat.splitter import Splitter
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Prompt
from processors.text.tokenizer import Tokenizer
from protocol.generation import Sampling

_MAX_PREFILLING = 16  # of a request's prompts at once, so that a newcomer never waits behind hundreds
_MAX_BIASED_AT_ONCE = 200_000  # tokens, over the choices that start in one step: the engine loads each one's anew
_MAX_UNREAD_DELTAS = 256  # beyond these, outputs wait in the service, which then pauses their choices


@dataclass(frozen=True)
class TokenCounts:
    """Each prompt counts once, however many choices it has."""

    prompt: int
    cached: int
    media: dict[str, int]  # of the prompt's, by modality
    generated: int
    reasoning: int


class Generation:
    """`n` choices for each prompt, in prompt order.

    One choice at a time runs on the request's own place in the queue. Each further one needs one of `spare_places`,
    which all requests share, so that many choices cannot crowd other clients out.
    """

    def __init__(
        self,
        service: LanguageService,
        tokenizer: Tokenizer,
        request_id: str,
        body: Request,
        prompts: list[tuple[Prompt, Sampling]],
        tally: Tally,
        new_splitter: Callable[[], Splitter | None] = lambda: None,
        spare_places: asyncio.Semaphore | None = None,
    ) -> None:
        self._service = service
        self._body = body
        self._spare_places = spare_places or asyncio.Semaphore(MAX_CHOICES)
        self._has_accounted = False
        self.request_id = request_id
        self.tally = tally
        self.notes: dict[str, Any] = {}  # for the client, on how its request was read
        self.echoed = ""  # the text that a chat's answer continues, if the client wants it repeated
        self.choices = [
            Choice(
                i * body.n + j,
                prompt,
                _reseeded(sampling, j),
                body.stops(),
                tokenizer,
                new_splitter(),
                keeps_stop=body.include_stop_str_in_output,
                keeps_special=not body.skip_special_tokens,
            )
            for i, (prompt, sampling) in enumerate(prompts)
            for j in range(body.n)
        ]
        self.leaders = self.choices[:: body.n]  # the first choice of each prompt
        self._wave_size = max(1, _MAX_BIASED_AT_ONCE // max(1, count_biased(prompts[0][1])))
        self._starts_in_waves = self._wave_size < len(self.choices)
        for choice in self.leaders:
            choice.tally.timings_ms.update(tally.timings_ms)

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Closing the generator aborts every unfinished choice."""
        return self._run(self.choices[0]) if len(self.choices) == 1 else self._merge()

    def counts(self) -> TokenCounts:
        prompts = [choice.prompt for choice in self.leaders]
        return TokenCounts(
            prompt=sum(len(prompt.token_ids) for prompt in prompts),
            cached=sum(choice.progress.num_cached_tokens for choice in self.leaders if choice.progress),
            media={
                modality: sum(prompt.num_media_tokens.get(modality, 0) for prompt in prompts)
                for modality in ("image", "video", "audio")
            },
            generated=sum(choice.num_tokens for choice in self.choices),
            reasoning=sum(choice.num_reasoning_tokens for choice in self.choices),
        )

    def timings_ms(self) -> dict[str, float]:
        """Of the choice that ended last. If none has ended, the first one's so far."""
        return (self.tally if self._has_accounted else self.choices[0].tally).timings_ms

    def summary(self) -> dict[str, Any]:
        """A reply's `epd` block."""
        timings = {stage: round(ms, 2) for stage, ms in self.timings_ms().items()}
        notes = {"notes": self.tally.notes} if self.tally.notes else {}
        return {"units": self.tally.units, "timings_ms": timings, **notes, **self.notes}

    async def _run(self, choice: Choice) -> AsyncGenerator[Delta, None]:
        outputs = self._service.generate(
            f"{self.request_id}-{choice.index}" if choice.index else self.request_id,
            choice.prompt,
            choice.sampling,
            choice.tally,
            self._body.cache_salt,
            is_first=not choice.index,
            priority=self._body.priority,
        )
        async with aclosing(outputs):
            async for output in outputs:
                delta = choice.advance(output)
                if delta.finish_reason:
                    choice.tally.finish_reason = "length" if delta.finish_reason == "length" else "stop"
                    break
                yield delta
            else:
                raise GenerationFailed("The engine ended this request without a reason.")
        self._account(choice)  # after the close, so that its tally is complete
        yield delta

    def _account(self, choice: Choice) -> None:
        """Units count once over all choices. Choices overlap in time, so the timings follow the last one to end."""
        self._has_accounted = True
        for key, origin in choice.tally.origins.items():
            self.tally.count(key, origin)
        self.tally.timings_ms = dict(choice.tally.timings_ms)
        if (leader := self.leaders[choice.index // self._body.n]) is not choice:  # it waited for its leader's prefill
            for stage, ms in leader.tally.timings_ms.items():
                if stage != "decode":
                    self.tally.timings_ms[stage] += ms

    async def _merge(self) -> AsyncGenerator[Delta, None]:
        deltas = asyncio.Queue[Delta | Exception](_MAX_UNREAD_DELTAS)
        ready = asyncio.Queue[Choice]()
        for leader in self.leaders[: 1 if self._starts_in_waves else _MAX_PREFILLING]:
            ready.put_nowait(leader)
        tasks = [asyncio.create_task(self._use_own_place(ready, deltas))]
        tasks.append(asyncio.create_task(self._use_spare_places(ready, deltas, tasks)))
        num_unfinished = len(self.choices)
        try:
            while num_unfinished:
                if isinstance(delta := await deltas.get(), Exception):
                    raise delta
                num_unfinished -= delta.finish_reason is not None
                yield delta
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _use_own_place(self, ready: asyncio.Queue[Choice], deltas: asyncio.Queue[Delta | Exception]) -> None:
        while True:
            await self._pump(await ready.get(), ready, deltas)

    async def _use_spare_places(
        self, ready: asyncio.Queue[Choice], deltas: asyncio.Queue[Delta | Exception], tasks: list[asyncio.Task[None]]
    ) -> None:
        """Asks for one place at a time, so that requests take turns."""
        while True:
            ready.put_nowait(await ready.get())  # waits for one, but leaves it for whichever place is free first
            await self._spare_places.acquire()
            if ready.empty():
                self._spare_places.release()
                continue
            tasks.append(asyncio.create_task(self._pump(ready.get_nowait(), ready, deltas)))
            tasks[-1].add_done_callback(lambda _: self._spare_places.release())
            await asyncio.sleep(0)  # to submit a choice can take milliseconds

    async def _pump(
        self, choice: Choice, ready: asyncio.Queue[Choice], deltas: asyncio.Queue[Delta | Exception]
    ) -> None:
        followers = self._followers(choice)
        try:
            async with aclosing(self._run(choice)) as own_deltas:
                async for delta in own_deltas:
                    while followers:
                        ready.put_nowait(followers.pop(0))
                    await deltas.put(delta)
        except Exception as error:
            await deltas.put(error)

    def _followers(self, choice: Choice) -> list[Choice]:
        """Ready once it is prefilled: its prompt's other choices, which find that cached, and one more prompt."""
        if self._starts_in_waves:
            width = min(self._wave_size, _MAX_PREFILLING)
            first = choice.index + width if choice.index else 1
            return self.choices[first : choice.index + width + 1]
        number, place = divmod(choice.index, self._body.n)
        if place:
            return []
        others = self.choices[choice.index + 1 : choice.index + self._body.n]
        return others + self.leaders[number + _MAX_PREFILLING :][:1]


def count_biased(sampling: Sampling) -> int:
    return len(sampling.logit_bias) + len(sampling.allowed_token_ids or ()) + sum(map(len, sampling.bad_words))


def _reseeded(sampling: Sampling, place: int) -> Sampling:
    # A large odd stride keeps the choices of neighbouring seeds apart.
    return msgspec.structs.replace(sampling, seed=(sampling.seed + place * 0x9E3779B97F4A7C15) % 2**63)
