"""The draft governor, which turns speculation off while it yields fewer tokens a second than plain decoding."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from llm_service.engine.scheduling.plan import Sampled
from llm_service.engine.scheduling.step import Step

_FIRST_STEPS = 64  # before the first trial
_SETTLED_STEPS = 256  # between later ones
_TRIAL_STEPS = 12
_DECAY = 0.95  # a step's weight in a rate, after each further step: a trial is compared with the recent past


@dataclass
class _Rate:
    """Of one request, so that it changes little when a few requests come or go."""

    num_tokens: float = 0.0
    seconds: float = 0.0

    def add(self, num_tokens: float, seconds: float) -> None:
        self.num_tokens = self.num_tokens * _DECAY + num_tokens
        self.seconds = self.seconds * _DECAY + seconds

    def beats(self, other: "_Rate") -> bool:
        """False unless both were measured."""
        return self.num_tokens * other.seconds > other.num_tokens * self.seconds


class DraftGovernor:
    """Keeps to one way of decoding, tries the other for a few steps now and then, and changes if that was faster."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_drafting = True
        self._clock = clock
        self._is_on_trial = False
        self._num_steps_left = _FIRST_STEPS
        self._rates = {True: _Rate(), False: _Rate()}  # with draft tokens, and without
        self._last_decode_at: float | None = None

    def observe(self, step: Step, sampled: Sampled) -> None:
        """Called as each step ends."""
        self._measure(step, sampled)
        if not sampled.token_ids:
            return
        self._num_steps_left -= 1
        if self._num_steps_left > 0:
            return
        if not self._is_on_trial:
            self.is_drafting = not self.is_drafting
            self._rates[self.is_drafting] = _Rate()
            self._num_steps_left = _TRIAL_STEPS
        else:
            if not self._rates[self.is_drafting].beats(self._rates[not self.is_drafting]):
                self.is_drafting = not self.is_drafting
            self._num_steps_left = _SETTLED_STEPS
        self._is_on_trial = not self._is_on_trial

    def _measure(self, step: Step, sampled: Sampled) -> None:
        """Only a decode step that follows another counts: other intervals hold prefill or idle time."""
        if not step.chunks or any(chunk.is_long or not chunk.samples for chunk in step.chunks):
            self._last_decode_at = None
            return
        now = self._clock()
        if self._last_decode_at is not None and not step.admits:
            num_tokens = sum(map(len, sampled.token_ids.values())) / len(step.chunks)
            has_drafts = any(chunk.num_guesses for chunk in step.chunks)
            self._rates[has_drafts].add(num_tokens, now - self._last_decode_at)
        self._last_decode_at = now
