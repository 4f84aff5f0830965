"""How prefills share a step's token budget."""

from llm_service.engine.scheduling.request import Request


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
