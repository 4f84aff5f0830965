"""The engine's tokens, as the text of one choice."""

import codecs
from dataclasses import dataclass

from llm_service.chat.cursor import unfinished
from llm_service.chat.errors import GenerationFailed
from llm_service.chat.splitter import Parts, Splitter
from llm_service.front.tally import Tally
from processors.layout import Prompt
from processors.text.tokenizer import BREAK, Tokenizer
from protocol.generation import Logprob, Output, Progress, Sampling


class StopStrings:
    """Cuts a text, fed in pieces, at the first stop string to end. What may begin one is held back."""

    def __init__(self, stops: list[str], keeps_stop: bool = False) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""
        self.found = False
        self.stop = ""  # the one that was found

    def feed(self, piece: str) -> str:
        text = self._held + piece
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self.found = True
            self.stop = text[start:end].replace(BREAK, "")
            self._held = ""
            return text[:end] if self._keeps_stop else text[:start]
        cut = unfinished(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


@dataclass(slots=True)
class Delta:
    """What a choice has gained. The ids and logprobs cover every generated token, whether or not it shows as text."""

    choice: "Choice"
    parts: Parts
    token_ids: list[int]
    logprobs: list[Logprob]
    finish_reason: str | None

    def extend(self, more: "Delta") -> None:
        self.parts.extend(more.parts)
        self.token_ids += more.token_ids
        self.logprobs += more.logprobs
        self.finish_reason = more.finish_reason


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
        *,
        keeps_stop: bool = False,
        keeps_special: bool = False,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.sampling = sampling
        self.progress: Progress | None = None
        self.tally = Tally()
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        self.stop_reason: str | int | None = None  # the caller's own stop string or token that ended it
        self._tokenizer = tokenizer
        self._splitter = splitter
        self._marks = splitter.marks if splitter else {}
        self._silent_ids = frozenset() if keeps_stop else sampling.stop_token_ids
        if not keeps_special:
            self._silent_ids |= tokenizer.special_ids.difference(self._marks)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for mark in self._marks.values():
            stops = stops + [stop.replace(mark[1:], mark) for stop in stops if mark[1:] in stop]
        self._stops = StopStrings(stops, keeps_stop) if stops else None

    def advance(self, output: Output) -> Delta:
        if output.error is not None:
            raise GenerationFailed(output.error)
        self.progress = self.progress or output.progress
        parts = Parts()
        count = 0
        for token_id in output.token_ids:
            count += 1
            self._take(token_id, parts)
            if self._is_cut():
                break
        finish_reason = None
        if output.finish_reason or self._is_cut():
            finish_reason = self._finish(output, parts)
        return Delta(self, parts, output.token_ids[:count], (output.logprobs or [])[:count], finish_reason)

    def _take(self, token_id: int, parts: Parts) -> None:
        self.num_tokens += 1
        if self._splitter and self._splitter.stage == "reasoning":
            self.num_reasoning_tokens += 1
        if token_id in self._silent_ids:
            return
        if mark := self._marks.get(token_id):
            text = self._utf8.decode(b"", final=True) + mark
        else:
            text = self._utf8.decode(self._tokenizer.token_bytes(token_id))
        self._write(text, parts)

    def _finish(self, output: Output, parts: Parts) -> str:
        if not self._is_cut():
            self._write(self._utf8.decode(b"", final=True), parts)
        has_stop_string = bool(self._stops and self._stops.found)
        rest = self._stops.flush() if self._stops else ""
        if self._splitter:
            self._splitter.feed(rest, parts, final=True, is_cut=has_stop_string or output.finish_reason != "stop")
        else:
            parts.content += rest
        if self._stops and has_stop_string:
            self.stop_reason = self._stops.stop
        elif not self._is_cut():
            if output.finish_reason != "stop":
                return "length"
            callers_own = self.sampling.stop_token_ids - self._tokenizer.stop_token_ids
            if output.token_ids and output.token_ids[-1] in callers_own:
                self.stop_reason = output.token_ids[-1]
        return "tool_calls" if self._splitter and self._splitter.num_calls else "stop"

    def _write(self, text: str, parts: Parts) -> None:
        if self._stops and self.num_tokens > self.sampling.min_tokens:
            text = self._stops.feed(text)
        if self._splitter:
            self._splitter.feed(text, parts)
        else:
            parts.content += text

    def _is_cut(self) -> bool:
        """Whether the choice has ended, whatever the engine would write next."""
        return bool((self._stops and self._stops.found) or (self._splitter and self._splitter.stage == "done"))
