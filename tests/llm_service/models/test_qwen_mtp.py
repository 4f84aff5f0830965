"""Qwen3.5's MTP layer, and its recurrent state under rejected drafts."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from llm_service.engine.build import build_engine
from llm_service.engine.options import EngineOptions
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Sampling
from tests.llm_service import engines
from tests.llm_service.engine.running.test_speculation import LONG, preempt_once, steer
from tests.llm_service.models.encoded import embeddings_of, encode_cases
from tests.llm_service.models.test_qwen_goldens import SMALL


@pytest.fixture
def folder(reference):
    return reference / "golden/qwen3.5-tiny"


def test_logits(folder, device):
    engine = engines.start(folder, device, speculative="mtp", num_speculative_tokens=1, enforce_eager=True)
    text = encode_cases(folder, device)[0]
    for count, wanted in enumerate(load_file(folder / "expected.safetensors")["text.mtp_logits"]):
        submit = text.submit(Sampling(1))
        submit.token_ids = submit.token_ids + text.case.token_ids[:count]
        torch.testing.assert_close(engines.last_logits(engine, submit)[1][1], wanted, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("graphs_on_cpu")
def test_rejected_drafts_change_no_token(folder, device):
    """With media, across a preemption and then after a prefix hit."""
    cases = encode_cases(folder, device)[2:5]
    submits, embeddings = [one.submit(Sampling(LONG, logprobs=0)) for one in cases], embeddings_of(cases)
    plain = engines.run(engines.start(folder, device), submits, embeddings)
    engine = engines.start(folder, device, speculative="mtp", num_speculative_tokens=3, **SMALL)
    steer(engine, {submit.request_id: one.token_ids for submit, one in zip(submits, plain, strict=True)}, 0.7)
    preempt_once(engine)
    for _ in range(2):
        answers = engines.run(engine, submits, embeddings)
        for answer, wanted in zip(answers, plain, strict=True):
            assert answer.token_ids == wanted.token_ids
            assert [p.value for p in answer.logprobs] == pytest.approx([p.value for p in wanted.logprobs], abs=1e-3)
    load = engine.load()
    assert all(answer.progress.num_cached_tokens for answer in answers) and load.num_preemptions == len(cases)
    assert 0.2 < load.num_accepted / load.num_guessed < 0.8


def test_engines_that_draft_different_numbers_of_tokens_do_not_pair(folder, device):
    def cache_format(count):
        options = EngineOptions(speculative="mtp", num_speculative_tokens=count, enforce_eager=True, **SMALL)
        options = replace(options, kv_cache_memory_bytes=64 << 20, max_num_seqs=4)
        return build_engine(Checkpoint(ModelOptions(str(folder))), options, Ranks(device)).ready.cache_format

    assert cache_format(1) != cache_format(3)
