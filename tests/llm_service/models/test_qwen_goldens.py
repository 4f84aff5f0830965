"""The Qwen goldens, from files to logits, in the test's own process."""

import statistics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from protocol.generation import Sampling
from tests.goldens import QWEN_GOLDENS
from tests.llm_service import engines
from tests.llm_service.engine.running.test_speculation import LONG, preempt_once
from tests.llm_service.models.encoded import embeddings_of, encode_cases

SMALL = {"block_size": 4, "max_num_batched_tokens": 19, "max_num_seqs": 8}  # steps end inside images
each_golden = pytest.mark.parametrize("name", QWEN_GOLDENS)


@pytest.fixture
def folder(reference, name):
    return reference / "golden" / name


@pytest.fixture
def expected(folder):
    return load_file(folder / "expected.safetensors")


def check(cases, answers):
    for encoded, answer in zip(cases, answers, strict=True):
        assert answer.token_ids[:8] == encoded.case.token_ids, encoded.case.name
        assert [logprob.value for logprob in answer.logprobs[:8]] == pytest.approx(encoded.case.logprobs, abs=1e-3)


@each_golden
def test_prompts_and_positions(folder, expected, device):
    for encoded in encode_cases(folder, device):
        prompt, positions = encoded.prompt, expected[f"{encoded.case.name}.position_ids"]
        assert prompt.token_ids == encoded.case.prompt_token_ids
        assert bool(prompt.rotary_positions) == bool(encoded.case.media)
        if encoded.case.media:
            assert np.frombuffer(prompt.rotary_positions, np.int32).reshape(-1, 3).T.tolist() == positions.tolist()


@each_golden
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_embeddings(folder, expected, device, dtype, tolerance):
    cases = [one for one in encode_cases(folder, device, dtype) if f"{one.case.name}.embeddings" in expected]
    for encoded in cases:
        name = encoded.case.name
        levels = [expected[f"{name}.embeddings"], *expected.get(f"{name}.deepstack", ())]
        rows = torch.cat([encoded.rows[span.key] for span in encoded.prompt.spans]).float()
        wanted = torch.cat(levels, 1)
        torch.testing.assert_close(rows[:, : wanted.shape[1]], wanted, atol=tolerance, rtol=0)
    assert len(cases) == 4


@each_golden
def test_logits(folder, expected, device):
    cases, engine = encode_cases(folder, device), engines.start(folder, device)
    for encoded in cases:
        _, logits = engines.last_logits(engine, encoded.submit(Sampling(8)), embeddings_of(cases))
        torch.testing.assert_close(logits, expected[f"{encoded.case.name}.step_logits"], atol=1e-3, rtol=0)


@each_golden
def test_bfloat16(folder, expected, device):
    cases, engine, errors = encode_cases(folder, device, "bfloat16"), engines.start(folder, device, "bfloat16"), []
    for encoded in cases:
        submit = encoded.submit(Sampling(8))
        logits = engines.forced_logits(engine, submit, encoded.case.token_ids, embeddings_of(cases))
        errors += (logits - expected[f"{encoded.case.name}.step_logits"]).abs().amax(1).tolist()
    assert statistics.median(errors) < 0.35


@each_golden
@pytest.mark.usefixtures("graphs_on_cpu")
def test_small_steps_prefix_hits_and_preemption(folder, device):
    cases, engine = encode_cases(folder, device), engines.start(folder, device, **SMALL)
    submits = [encoded.submit(Sampling(LONG // 2 + 4, logprobs=0)) for encoded in cases]
    first = engines.run(engine, submits, embeddings_of(cases))
    check(cases, first)
    preempt_once(engine)
    again = engines.run(engine, submits, embeddings_of(cases))
    check(cases, again)
    assert [answer.token_ids for answer in again] == [answer.token_ids for answer in first]
    assert [answer.progress.num_cached_tokens for answer in again] == [(len(s.token_ids) - 1) // 4 * 4 for s in submits]
    assert engine.load().num_preemptions == len(cases)
