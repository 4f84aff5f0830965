"""How prefills share a step's token budget."""

from collections import deque

from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import Step

_AIM = 0.95  # of the bound
_NEAR = 0.75  # of the aim: a step that takes this long shows how many tokens fit
_ROOMY = 0.9  # of the aim: a quicker step has room for another grain, however much of its time is fixed
_STEEPNESS = 1.5  # tokens change faster than time, since about a third of a step's time is fixed
_REMEMBERED = 32  # steps
_GROWTH = 1 / 4  # of the way to the size that a quick step suggests
_MOST_CUT = 1 / 2  # by one slow step, which may have been held up by something else
_GRAINS = 32  # in a whole step; by default, one is the distance between two sizes of CUDA graph
_CALM_AFTER = 4  # steps in a row during which no unit was being encoded


class PrefillPacer:
    """Sizes the prefill that joins running streams, from measured step times, so that their gaps keep a bound.

    A tower on the same GPU can double a step's time, so steps beside encoding have a size of their own.
    """

    def __init__(self, max_seconds: float, max_step_tokens: int) -> None:
        self._grain = max(1, max_step_tokens // _GRAINS)
        self._calm = _PacedSize(_AIM * max_seconds, max_step_tokens, self._grain)
        self._beside_encoding = _PacedSize(_AIM * max_seconds, max_step_tokens, self._grain)
        self._num_calm_steps = _CALM_AFTER

    def room_beside(self, num_decoded: int, *, is_encoding: bool) -> int:
        """The prefill tokens of a step with this many others. Together they fill a graph, with no padding."""
        if is_encoding:
            self._num_calm_steps = 0
        num_grains = round((self._current.num_tokens + num_decoded) / self._grain)
        return max(1, num_grains * self._grain - num_decoded)

    def observe(self, step: Step, seconds: float) -> None:
        self._current.observe(sum(len(chunk.token_ids) for chunk in step.chunks if chunk.is_long), seconds)
        self._num_calm_steps += 1

    @property
    def _current(self) -> "_PacedSize":
        return self._calm if self._num_calm_steps >= _CALM_AFTER else self._beside_encoding


class _PacedSize:
    """It grows while steps are quick, up to what the slowest of the recent ones allows."""

    def __init__(self, aim_seconds: float, max_step_tokens: int, grain: int) -> None:
        self._grain = grain
        self._aim = aim_seconds
        self._most = max_step_tokens
        self._least = max(1, max_step_tokens // 16)  # prefills advance even if the decodes alone miss the bound
        self._limits: deque[float] = deque(maxlen=_REMEMBERED)
        self.num_tokens = max(self._least, max_step_tokens / 4)

    def observe(self, num_prefilled: int, seconds: float) -> None:
        if not num_prefilled or not seconds:
            self._limits.append(self._most)
            return
        fitting = num_prefilled * (self._aim / seconds) ** _STEEPNESS
        if seconds < _ROOMY * self._aim:
            fitting = max(fitting, num_prefilled + self._grain)
        is_near = seconds > _NEAR * self._aim
        self._limits.append(max(fitting, self.num_tokens * _MOST_CUT) if is_near else self._most)
        grown = self.num_tokens + max(0, fitting - self.num_tokens) * _GROWTH
        self.num_tokens = max(self._least, min(grown, self._most, *self._limits))


def share_among_prefills(num_ready: dict[Request, int], budget: int) -> dict[Request, int]:
    """The first is sure of half the budget. The rest goes by priority, and then to those with the least left to do."""
    if not num_ready:
        return {}
    shares = dict.fromkeys(num_ready, 0)
    first = next(iter(num_ready))
    shares[first] = min(num_ready[first], -(-budget // 2))
    budget -= shares[first]
    for request in sorted(num_ready, key=lambda request: (request.priority, request.num_tokens - request.num_computed)):
        more = min(budget, num_ready[request] - shares[request])
        shares[request] += more
        budget -= more
    return shares
