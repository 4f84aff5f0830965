"""How prefills share a step's token budget."""

from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import Step

_AIM = 0.75  # of the bound, since steps of one size vary
_GROWTH = 1 / 8  # of the way to the size that a quick step suggests
_MOST_CUT = 1 / 2  # by one slow step, which may have been held up by something else


class PrefillPacer:
    """Sizes the prefill that joins running streams, from measured step times, so that their gaps keep a bound."""

    def __init__(self, max_seconds: float, max_step_tokens: int) -> None:
        self._aim = _AIM * max_seconds
        self._most = max_step_tokens
        self._least = max(1, max_step_tokens // 16)  # prefills advance even if the decodes alone miss the bound
        self._size = max(self._least, max_step_tokens / 4)

    @property
    def num_tokens(self) -> int:
        return int(self._size)

    def observe(self, step: Step, seconds: float) -> None:
        num_prefilled = sum(len(chunk.token_ids) for chunk in step.chunks if chunk.is_long)
        if not num_prefilled or not seconds:
            return
        fitting = num_prefilled * self._aim / seconds
        if seconds > self._aim:
            self._size = max(min(self._size, fitting), self._size * _MOST_CUT, self._least)
        elif fitting > self._size:
            self._size = min(self._size + (fitting - self._size) * _GROWTH, self._most)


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
