from llm_service.engine.scheduling.drafting import DraftGovernor
from llm_service.engine.scheduling.plan import Sampled
from llm_service.engine.scheduling.step import Chunk, Step


def share_drafted(governor, clock, accepted_every):
    """Over 1,000 steps, of which one with a draft token costs 1.4 plain ones."""
    drafted = []
    for number in range(1000):
        drafts = int(governor.is_drafting)
        clock[0] += 1 + 0.4 * drafts
        tokens = [7] * (1 + (drafts and number % accepted_every == 0))
        governor.observe(Step([Chunk(0, 5, [7] * (1 + drafts), True, num_guesses=drafts)]), Sampled({0: tokens}))
        drafted.append(drafts)
    return sum(drafted) / len(drafted)


def test_drafting_stops_while_it_loses_and_resumes_when_it_wins():
    clock = [0.0]
    governor = DraftGovernor(lambda: clock[0])
    assert share_drafted(governor, clock, accepted_every=2) > 0.9
    share_drafted(governor, clock, accepted_every=5)
    assert share_drafted(governor, clock, accepted_every=5) < 0.1
    share_drafted(governor, clock, accepted_every=1)
    assert share_drafted(governor, clock, accepted_every=1) > 0.9
