import pytest

from protocol.errors import SetupError
from protocol.generation import Sampling
from tests import goldens
from tests.llm_service import engines
from tests.paths import KIMI


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("family", goldens.CHECKPOINTS)
def test_every_case_survives_preemption_between_its_tokens(family, reuse, device):
    engine = engines.start(goldens.CHECKPOINTS[family], device, block_size=4, enable_prefix_caching=reuse)
    scheduler, cases, embeddings, preempted = engine.scheduler, goldens.cases(family), {}, set()
    plan = scheduler.plan

    def preempt_then_plan():
        for request in list(scheduler.running):
            if request.num_output_tokens >= 3 and request.id not in preempted:
                preempted.add(request.id)
                scheduler.preempt(request)
        return plan()

    scheduler.plan = preempt_then_plan
    submits = [engines.golden_submit(family, case, Sampling(8, logprobs=0), embeddings) for case in cases]
    for case, answer in zip(cases, engines.run(engine, submits, embeddings), strict=True):
        assert answer.token_ids == case.token_ids
        assert [logprob.value for logprob in answer.logprobs] == pytest.approx(case.logprobs, abs=1e-3)
    assert len(preempted) == len(cases)


def test_a_context_that_cannot_fit_is_refused(device):
    with pytest.raises(SetupError, match="holds 96 tokens, fewer than --max-model-len 200"):
        engines.start(KIMI, device, kv_cache_memory_bytes=960 * 100, max_model_len=200)
