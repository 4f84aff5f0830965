"""A request as the scheduler holds it."""

import hashlib
import time
from array import array
from bisect import bisect_right
from collections.abc import Iterator

from protocol.generation import Logprob, Progress, Sampling, Span, Submit


class Request:
    """Counters look ahead: they already include the steps that are planned but not yet committed.

    Invariant: num_computed <= num_tokens, with equality only when nothing is left to sample.
    """

    def __init__(self, submit: Submit, arrival: int, lookahead: int = 0) -> None:
        """A cached position depends on the `lookahead` tokens after it."""
        self.id, self.arrival, self.sampling = submit.request_id, arrival, submit.sampling
        self.token_ids, self.spans = list(submit.token_ids), submit.spans
        self.num_prompt_tokens = len(submit.token_ids)
        self.num_computed = 0  # while it waits: the prefix hit that it expects
        self.num_pending = 0  # tokens being sampled, and so not yet in `token_ids`
        self.finished = False
        self.min_remote_tokens = submit.min_remote_tokens
        self.ticket = 0  # while its pages are on their way from a prefill worker
        self.goal: int | None = None  # on a prefill worker: the position to compute up to

        self.lane = 0
        self.seat: int | None = None  # its row of the page tables, while it runs
        self.pages: list[list[int]] = []  # for each pool, by position; 0 where a window has moved on
        self.slot = 0  # of its recurrent state
        self.num_published = 0  # pages offered to the prefix cache
        self.num_shared = 0  # tokens in common with an earlier prompt, whether or not they were a hit
        self._lookahead = lookahead
        self._hashes = [hashlib.sha256(submit.cache_salt.encode(errors="surrogatepass")).digest()]

        self.num_cached_tokens = 0
        self.num_scored = 0  # prompt positions whose next token has its logprob
        self.prompt_logprobs: list[Logprob] = []
        self.seconds = {"queue": 0.0, "encode_wait": 0.0, "prefill": 0.0}
        self._stage, self._since = "queue", time.monotonic()

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    def spans_in(self, start: int, stop: int) -> Iterator[Span]:
        """The spans that touch positions [start, stop), cut to fit."""
        for index in range(bisect_right(self.spans, start, key=lambda span: span.start + span.count), len(self.spans)):
            span = self.spans[index]
            if span.start >= stop:
                return
            first, last = max(start, span.start), min(stop, span.start + span.count)
            yield Span(span.key, first, span.offset + first - span.start, last - first, span.num_rows)

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Names everything up to the end of that page: tokens, and the unit rows behind the placeholders."""
        while len(self._hashes) <= index + 1:
            start = (len(self._hashes) - 1) * page_size
            token_ids = self.token_ids[start : start + page_size + self._lookahead]
            digest = hashlib.sha256(self._hashes[-1] + array("i", token_ids).tobytes())
            for span in self.spans_in(start, start + page_size):
                digest.update(span.key + array("i", (span.start, span.offset, span.count)).tobytes())
            self._hashes.append(digest.digest())
        return self._hashes[index + 1]

    def enter(self, stage: str) -> None:
        """Charges the time since the last call to the stage that it was in."""
        now = time.monotonic()
        self.seconds[self._stage] += now - self._since
        self._stage, self._since = stage, now

    def progress(self) -> Progress:
        """Ends the timing of its prefill."""
        self.enter("queue")
        queue, encode_wait, prefill = (seconds * 1000 for seconds in self.seconds.values())
        scores = None if self.sampling.prompt_logprobs is None else self.prompt_logprobs
        return Progress(self.num_cached_tokens, queue, encode_wait, prefill, scores)


def reads_history(sampling: Sampling) -> bool:
    """Whether a token can only be chosen once the one before it is known on the host."""
    penalised = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    return bool(penalised or sampling.grammar)
