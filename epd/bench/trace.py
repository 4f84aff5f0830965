"""One request's stream of server-sent events, reduced to when its tokens came."""

from typing import Any

import msgspec
from msgspec import Struct


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    epd: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


class Trace:
    """Times are seconds on the caller's clock."""

    def __init__(self, kind: str, sent: float) -> None:
        self.kind = kind
        self.sent = sent
        self.ended = sent  # when the finish reason or the failure came
        self.times: list[float] = []  # of each chunk that held tokens
        self.counts: list[int] = []  # its token ids, or 1 where the server gives only text
        self.cause: str | None = None  # of a failure, in words that like failures share
        self.message = ""
        self.epd: Any = None  # where the work went, if the server says
        self._usage = _Usage()
        self._finished = False
        self._partial = b""

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._partial = (self._partial + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"[DONE]", b""):
                try:
                    self._take(_decode(payload), now)
                except ValueError as error:
                    self.fail("malformed chunk", f"{error}: {payload[:100]!r}", now)

    def close(self, now: float) -> None:
        self.feed(b"\n", now)
        if not self._finished:
            self.fail("stream cut short", "The stream ended with no finish reason.", now)

    def fail(self, cause: str, message: str, now: float) -> None:
        if self.cause is None:
            self.cause = cause
            self.message = " ".join(message.split())[:300]
            self.ended = now

    def _take(self, chunk: _Chunk, now: float) -> None:
        if chunk.error:
            self.fail("error in stream", str(chunk.error), now)
        for choice in chunk.choices or ():
            delta = choice.delta
            has_text = choice.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content))
            if choice.token_ids or has_text:
                self.times.append(now)
                self.counts.append(len(choice.token_ids) if choice.token_ids else 1)
            if choice.finish_reason in ("abort", "error"):
                self.fail("error in stream", f"The finish reason is {choice.finish_reason}.", now)
            elif choice.finish_reason and self.cause is None:
                self._finished = True
                self.ended = now
        self._usage = chunk.usage or self._usage
        self.epd = chunk.epd or self.epd

    @property
    def num_input_tokens(self) -> int | None:
        return self._usage.prompt_tokens

    @property
    def num_output_tokens(self) -> int:
        return self._usage.completion_tokens or sum(self.counts)

    def latencies_ms(self) -> dict[str, float]:
        """Those of ttft, tpot and e2el that this stream shows."""
        latencies = {"e2el": self.ended - self.sent}
        if self.times:
            latencies["ttft"] = self.times[0] - self.sent
            # The first chunk may hold several tokens, and the last tokens may show no text.
            if (num_later := self.num_output_tokens - self.counts[0]) > 0:
                latencies["tpot"] = (self.ended - self.times[0]) / num_later
        return {name: 1000 * seconds for name, seconds in latencies.items()}
