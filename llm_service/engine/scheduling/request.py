"""A request as the scheduler holds it."""

import hashlib
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from llm_service.engine.scheduling.step import LAST_SAMPLED, Chunk
from protocol.generation import Logprob, Output, Progress, Sampling, Span, Submit


class Request:
    """Counters look ahead: they already include the steps that are planned but not yet committed.

    They leave out draft tokens until those are accepted.
    Invariant: num_computed <= num_tokens, with equality only when nothing is left to sample.
    """

    def __init__(self, submit: Submit, arrival: int, lookahead: int = 0) -> None:
        """A cached position depends on the `lookahead` tokens after it."""
        self.id = submit.request_id
        self.arrival = arrival
        self.priority = submit.priority
        self.sampling = submit.sampling
        self.token_ids = list(submit.token_ids)
        self.spans = submit.spans
        self.num_prompt_tokens = len(submit.token_ids)
        self.num_computed = 0  # while it waits: the prefix hit that it expects
        self.num_pending = 0  # tokens being sampled, and so not yet in `token_ids`
        self.num_unverified = 0  # draft tokens in flight
        self.paused = False
        self.finished = False
        self.min_remote_tokens = submit.min_remote_tokens
        self.ticket = 0  # while its pages are on their way from a prefill worker
        self.goal: int | None = None  # on a prefill worker: the position to compute up to

        self.lane = 0  # its data-parallel rank
        self.seat: int | None = None  # its request slot: its row of the tables on the device, while it runs
        self.num_admissions = 0
        self.pages: list[list[int]] = []  # for each pool, by position; 0 where a window has moved on
        self.slot = 0  # of its recurrent state
        self.num_published = 0  # pages offered to the prefix cache
        self.num_shared = 0  # tokens in common with an earlier prompt, whether or not they were a hit
        self._lookahead = lookahead
        self._hashes = [hashlib.sha256(submit.cache_salt.encode(errors="surrogatepass")).digest()]
        self._rotary_offsets = _rotary_offsets(submit)

        self.num_cached_tokens = 0
        self.num_scored = 0  # prompt positions whose next token has its logprob
        self.prompt_logprobs: list[Logprob] = []
        self.seconds = {"queue": 0.0, "encode_wait": 0.0, "prefill": 0.0}
        self._stage = "queue"
        self._since = time.monotonic()

    @property
    def precedence(self) -> tuple[int, int]:
        """The lowest runs first, and is preempted last."""
        return self.priority, self.arrival

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def is_prefilling(self) -> bool:
        return self.num_computed < max(self.num_prompt_tokens, self.num_tokens - 1)

    def spans_in(self, start: int, stop: int) -> Iterator[Span]:
        """The spans that touch positions [start, stop), cut to fit."""
        for index in range(bisect_right(self.spans, start, key=lambda span: span.start + span.count), len(self.spans)):
            span = self.spans[index]
            if span.start >= stop:
                return
            first = max(start, span.start)
            last = min(stop, span.start + span.count)
            yield Span(span.key, first, span.offset + first - span.start, last - first, span.num_rows)

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Names everything up to the end of that page: tokens, the unit rows behind placeholders, rotary positions."""
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * page_size
            stop = start + page_size
            digest = hashlib.sha256(self._hashes[-1])
            digest.update(array("i", self.token_ids[start : stop + self._lookahead]))
            for span in self.spans_in(start, stop) if self.spans else ():
                digest.update(span.key + array("i", (span.start, span.offset, span.count)).tobytes())
            if any(rotary_offsets := self._rotary_offsets_in(start, stop)):
                digest.update(rotary_offsets)
            self._hashes.append(digest.digest())
        return self._hashes[index + 1]

    def take_chunk(self, stop: int) -> Chunk:
        """Its positions up to `stop`, which now count as computed. Those past its tokens hold draft tokens."""
        assert self.seat is not None
        start = self.num_computed
        num_draft_tokens = max(0, stop - self.num_tokens)
        known_stop = stop - num_draft_tokens
        token_ids = self.token_ids[start:known_stop] or [LAST_SAMPLED]
        chunk = Chunk(
            self.seat,
            start,
            token_ids + [LAST_SAMPLED] * num_draft_tokens,
            samples=known_stop == self.num_tokens,
            lane=self.lane,
            num_guesses=num_draft_tokens,
            max_shift=self.num_unverified,
        )
        if self._lookahead:
            chunk.following = self.token_ids[known_stop : known_stop + self._lookahead]
            chunk.num_redone = max(0, start - max(0, self.num_tokens - self._lookahead))
        chunk.rotary_offsets = self._rotary_offsets_in(start - chunk.num_redone, stop)
        scored_stop = min(known_stop, self.num_prompt_tokens - 1)
        if self.sampling.prompt_logprobs is not None and scored_stop > max(start, self.num_scored):
            chunk.num_scored = scored_stop - start
            self.num_scored = scored_stop
        self.num_computed = known_stop
        self.num_pending += chunk.samples
        self.num_unverified += num_draft_tokens
        return chunk

    def accept(self, token_ids: list[int], logprobs: list[Logprob] | None) -> Output:
        """Takes what a step sampled: its accepted draft tokens, and one more."""
        sampling = self.sampling
        if len(token_ids) > 1:
            stops = (count for count, token in enumerate(token_ids, 1) if token in sampling.stop_token_ids)
            token_ids = token_ids[: next(stops, None)]
            logprobs = logprobs and logprobs[: len(token_ids)]
        if self.seat is not None:  # else it was preempted meanwhile
            self.num_computed += len(token_ids) - 1
        output = Output(self.id, token_ids, logprobs)
        if self.num_output_tokens == 0:
            output.progress = self.progress()
        self.num_pending -= 1
        self.token_ids += token_ids
        if sampling.max_tokens == 0:
            return Output(self.id, [], finish_reason="length", progress=output.progress)
        if token_ids[-1] in sampling.stop_token_ids:
            output.finish_reason = "stop"
        elif self.num_output_tokens == sampling.max_tokens:
            output.finish_reason = "length"
        return output

    def enter(self, stage: str) -> None:
        """Charges the time since the last call to the stage that it was in."""
        now = time.monotonic()
        self.seconds[self._stage] += now - self._since
        self._stage = stage
        self._since = now

    def progress(self) -> Progress:
        """Ends the timing of its prefill."""
        self.enter("queue")
        queue, encode_wait, prefill = (seconds * 1000 for seconds in self.seconds.values())
        scores = None if self.sampling.prompt_logprobs is None else self.prompt_logprobs
        return Progress(self.num_cached_tokens, queue, encode_wait, prefill, scores)

    def _rotary_offsets_in(self, start: int, stop: int) -> bytes:
        if self._rotary_offsets is None:
            return b""
        return self._rotary_offsets.take(np.arange(start, stop), axis=0, mode="clip").tobytes()


def _rotary_offsets(submit: Submit) -> np.ndarray | None:
    """int32 [prompt tokens + 1, axes]: rotary position less cache position. The last row holds for all the output."""
    if not submit.rotary_positions:
        return None
    prompt = np.frombuffer(submit.rotary_positions, np.int32).reshape(len(submit.token_ids), -1)
    positions = np.pad(prompt, ((0, 1), (0, 0)), constant_values=prompt.max() + 1)
    return positions - np.arange(len(positions), dtype=np.int32)[:, None]


def reads_history(sampling: Sampling) -> bool:
    """Whether the choice of a token depends on the tokens before it, other than through the logits."""
    return sampling.is_constrained or is_penalised(sampling)


def is_penalised(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)
