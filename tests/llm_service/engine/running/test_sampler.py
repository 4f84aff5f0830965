import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from llm_service.engine.running.sampler import sample
from llm_service.engine.scheduling.request import Request
from protocol.generation import Sampling, Submit
from tests.llm_service import engines
from tests.llm_service.models.made import prompt_of
from tests.paths import MIMO_CHECKPOINT

LOGITS = torch.randn(12, generator=torch.Generator().manual_seed(0)) * 1.5
PROMPT = [0, 3, 3, 5]


def request(output=(), **settings):
    made = Request(Submit("r", PROMPT, [], Sampling(8, **settings)), 0)
    made.token_ids += output
    return made


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"temperature": 1.0, "top_k": 3}, [TopKLogitsWarper(3)]),
        ({"temperature": 2.0, "top_p": 0.7}, [TemperatureLogitsWarper(2.0), TopPLogitsWarper(0.7)]),
        ({"temperature": 1.0, "top_k": 5, "top_p": 0.9}, [TopKLogitsWarper(5), TopPLogitsWarper(0.9)]),
        ({"temperature": 1.0, "min_p": 0.1}, [MinPLogitsWarper(0.1)]),
        ({"temperature": 1.0, "repetition_penalty": 1.8}, [RepetitionPenaltyLogitsProcessor(1.8)]),
    ],
)
def test_draws_follow_transformers_distribution(settings, processors, device):
    count = 20_000
    want = LogitsProcessorList(processors)(torch.tensor([PROMPT]), LOGITS[None].clone())[0].softmax(-1)
    tokens = sample(LOGITS.to(device).expand(count, -1), [request(**settings)] * count, range(count)).cpu()
    got = tokens.bincount(minlength=len(LOGITS)) / count
    assert (got[want == 0] == 0).all()
    torch.testing.assert_close(got, want, atol=0.012, rtol=0)  # over 3 standard errors


def test_a_draw_depends_on_its_seed_and_position_and_not_on_its_batch(device):
    logits, ours = LOGITS.to(device).expand(200, -1), request(temperature=1.0, seed=7)
    alone = sample(logits[:100], [ours] * 100, range(100))
    others = [request(temperature=0.3, top_k=2), request()] * 50
    assert torch.equal(sample(logits, others + [ours] * 100, [*range(100), *range(100)])[100:], alone)
    assert not torch.equal(sample(logits[:100], [request(temperature=1.0, seed=8)] * 100, range(100)), alone)


def test_penalties_count_the_output_and_bias_adds(device):
    logits = torch.tensor([3.0, 2.5, 2.0, 0, 0, 0], device=device).expand(5, -1)
    requests = [
        request(presence_penalty=2.0),  # token 0 is in the prompt alone
        request([0, 0, 0], presence_penalty=0.4),
        request([0, 0], frequency_penalty=0.4),
        request([0, 1], presence_penalty=1.5),
        request(logit_bias={4: 3.5}),
    ]
    assert sample(logits, requests, [0] * 5).tolist() == [0, 0, 1, 2, 4]
    assert logits[0, 0] == 3


def test_allowed_tokens_and_a_least_length_bar_the_others(device):
    logits = torch.tensor([3.0, 2.5, 2.0, 0, 0, 0], device=device).expand(3, -1)
    held_back = request(min_tokens=2, stop_token_ids=frozenset([0, 1]))
    requests = [request(allowed_token_ids=frozenset([2, 4])), held_back, held_back]
    assert sample(logits, requests, [len(PROMPT), len(PROMPT) + 1, len(PROMPT) + 2]).tolist() == [2, 2, 0]


def test_counts_on_the_device_follow_the_output_through_preemption_and_reused_slots(device, graphs_on_cpu):
    """Against a sampler that is given each token's whole history afresh."""
    sampling = Sampling(24, repetition_penalty=1.5, presence_penalty=0.3, frequency_penalty=0.4)
    submits = [Submit(str(n), prompt_of(5 + n), [], sampling) for n in range(3)]
    engine = engines.start(MIMO_CHECKPOINT, device, max_num_seqs=2, max_num_batched_tokens=32)
    plan = engine.scheduler.plan

    def preempt_then_plan():
        if engine.num_steps % 10 == 9 and engine.scheduler.running:
            engine.scheduler.preempt(engine.scheduler.running[0])
        return plan()

    engine.scheduler.plan = preempt_then_plan
    plain = engines.start(MIMO_CHECKPOINT, device, enforce_eager=True)
    for submit, answer in zip(submits, engines.run(engine, submits), strict=True):
        history = Request(submit, 0)
        logits = engines.forced_logits(plain, Submit("a", submit.token_ids, [], Sampling(24)), answer.token_ids)
        for row, token in zip(logits, answer.token_ids, strict=True):
            assert sample(row[None], [history], [0]).item() == token
            history.token_ids.append(token)
    assert engine.load().num_preemptions > 2
