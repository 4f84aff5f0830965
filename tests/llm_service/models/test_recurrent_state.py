"""A state that cannot be rewound, through everything the scheduler does to a request. Transformers is the oracle."""

import pytest

from protocol.generation import Sampling, Submit
from tests.llm_service import engines
from tests.llm_service.models.made import prompt_of

SLOT_BYTES = 3 * 8 * 16 * 16 * 4  # lightning layers x heads x width x width, in float32
TOKEN_BYTES = 2 * 2 * 16 * 4  # K and V x KV heads x width, in the one softmax layer


@pytest.fixture
def model(made):
    return made("text01")


def ask(model, engine, *prompts, count=6):
    """Checks every answer, and returns how many tokens of each prompt came from the cache."""
    submits = [Submit(str(index), prompt, [], Sampling(count, logprobs=0)) for index, prompt in enumerate(prompts)]
    answers = engines.run(engine, submits)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert len(answer.token_ids) == count
        model.check(prompt, answer.token_ids, [logprob.value for logprob in answer.logprobs])
    return [answer.progress.num_cached_tokens for answer in answers]


@pytest.mark.parametrize("step_tokens", [7, 64, 512])
def test_prefill_in_chunks_beside_other_requests(model, device, step_tokens):
    engine = engines.start(model.folder, device, max_num_batched_tokens=step_tokens, max_num_seqs=4)
    ask(model, engine, *(prompt_of(length, seed=length) for length in (1, 300, 33, 16, 2)))


def test_a_reused_slot_starts_from_nothing(model, device):
    engine = engines.start(model.folder, device, state_cache_bytes=SLOT_BYTES)
    assert ask(model, engine, prompt_of(40), prompt_of(40), prompt_of(1, seed=1)) == [0, 0, 0]


@pytest.mark.parametrize("reuse", [True, False])
def test_a_preempted_request_carries_on_exactly(model, device, reuse):
    """The pages hold all four prompts, but not their answers too."""
    memory = {"state_cache_bytes": 8 * SLOT_BYTES, "kv_cache_memory_bytes": 8 * SLOT_BYTES + 128 * TOKEN_BYTES}
    engine = engines.start(model.folder, device, block_size=4, enable_prefix_caching=reuse, **memory)
    ask(model, engine, *(prompt_of(19, seed) for seed in range(4)), count=40)
    assert engine.load().num_preemptions > 0


def test_a_prefix_is_reused_only_where_a_snapshot_was_taken(model, device):
    engine, first = engines.start(model.folder, device), prompt_of(100)
    assert ask(model, engine, first) == [0]
    assert ask(model, engine, first, first + prompt_of(30, seed=1)) == [96, 96]
    # The pages of the first 50 tokens are cached, but their state is not until a prompt has parted there.
    assert ask(model, engine, first[:50] + prompt_of(30, seed=2)) == [0]
    assert ask(model, engine, first[:50] + prompt_of(30, seed=3)) == [48]


def test_snapshots_keep_to_their_budget(model, device):
    engine = engines.start(model.folder, device, state_cache_bytes=3 * SLOT_BYTES)
    states = [state.tensors[0] for state in engine.executor.runner.model.states if len(state.tensors) == 1]
    assert sum(state[1:].nbytes for state in states) == 3 * SLOT_BYTES  # slot 0 is for padding
    prompts = [prompt_of(20, seed) for seed in range(4)]
    for prompt in prompts:
        assert ask(model, engine, prompt) == [0]
    assert [ask(model, engine, prompt) for prompt in (prompts[-1], prompts[0])] == [[16], [0]]
