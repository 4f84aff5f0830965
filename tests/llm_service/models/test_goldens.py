"""The decoders alone, on the goldens' own embeddings."""

import json
import statistics

import pytest
import torch

from llm_service.models.layers import latent_attention
from protocol.generation import Sampling
from tests import goldens
from tests.llm_service import engines
from tests.paths import KIMI, MIMO, MIMO_CHECKPOINT


@pytest.mark.parametrize("family", goldens.CHECKPOINTS)
def test_logits_and_tokens(family, device):
    engine, embeddings = engines.start(goldens.CHECKPOINTS[family], device), {}
    for case in goldens.cases(family):
        submit = engines.golden_submit(family, case, Sampling(8, logprobs=0), embeddings)
        answer, logits = engines.last_logits(engine, submit, embeddings)
        assert answer.token_ids == case.token_ids
        assert [logprob.value for logprob in answer.logprobs] == pytest.approx(case.logprobs, abs=1e-3)
        torch.testing.assert_close(logits[0], case.logits, atol=1e-3, rtol=0)
        if family == "kimi":
            torch.testing.assert_close(logits, goldens.tensors(family)[f"{case.name}.step_logits"], atol=1e-3, rtol=0)


def test_kimi_prompt_logprobs_across_chunks(device):
    engine, embeddings = engines.start(KIMI, device, max_num_batched_tokens=50), {}
    cases = goldens.cases("kimi")
    submits = [engines.golden_submit("kimi", case, Sampling(0, prompt_logprobs=0), embeddings) for case in cases]
    for _ in range(2):  # a prefix hit must not skip positions that are to be scored
        for case, answer in zip(cases, engines.run(engine, submits, embeddings), strict=True):
            expected = goldens.tensors("kimi")[f"{case.name}.prompt_logprobs"].tolist()
            assert [logprob.value for logprob in answer.progress.prompt_logprobs] == pytest.approx(expected, abs=1e-3)
            assert answer.token_ids == []


def test_kimi_expands_a_long_context_a_head_at_a_time(device, monkeypatch):
    """All cases at once, in chunks, so that one step has decodes, expanded prefills and absorbed ones."""
    monkeypatch.setattr(latent_attention, "_MOST_PADDED", 0)
    monkeypatch.setattr(latent_attention, "_LEAST_EXPANDED", 20)
    monkeypatch.setattr(latent_attention, "_EXPANDED_BYTES", 1)
    engine = engines.start(KIMI, device, max_num_batched_tokens=50, enforce_eager=True)
    embeddings = {}
    cases = goldens.cases("kimi")
    submits = [engines.golden_submit("kimi", case, Sampling(8, logprobs=0), embeddings) for case in cases]
    for case, answer in zip(cases, engines.run(engine, submits, embeddings), strict=True):
        assert [logprob.value for logprob in answer.logprobs] == pytest.approx(case.logprobs, abs=1e-3)


def test_kimi_in_bfloat16(device):
    """On a GPU, the experts stay packed as INT4."""
    engine, embeddings, errors = engines.start(KIMI, device, "bfloat16"), {}, []
    for case in goldens.cases("kimi"):
        submit = engines.golden_submit("kimi", case, Sampling(8), embeddings, torch.bfloat16)
        logits = engines.forced_logits(engine, submit, case.token_ids, embeddings)
        errors += (logits - goldens.tensors("kimi")[f"{case.name}.step_logits"]).abs().amax(1).tolist()
    assert statistics.median(errors) < 0.25


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_mimo_in_bfloat16(device, cache):
    """This golden states no bound for its language model, so it gets that of the Flash golden of the same width."""
    engine, embeddings, errors = engines.start(MIMO_CHECKPOINT, device, "bfloat16", kv_cache_dtype=cache), {}, []
    for case in goldens.cases("mimo"):
        submit = engines.golden_submit("mimo", case, Sampling(1), embeddings, torch.bfloat16)
        errors.append(float((engines.last_logits(engine, submit, embeddings)[1][0] - case.logits).abs().max()))
    print(f"median {statistics.median(errors):.3f}")
    assert statistics.median(errors) < 2 * goldens.TEXT_GOLDENS["mimo-v2-flash-tiny"][cache]


def test_mimo_with_the_other_window(device):
    golden = json.loads((MIMO / "cases.json").read_text())
    engine = engines.start(MIMO_CHECKPOINT, device, overrides={"sliding_window_size": golden["other_window_keys"]})
    embeddings = {}
    for case, entry in zip(goldens.cases("mimo"), golden["cases"], strict=True):
        answer, logits = engines.last_logits(
            engine, engines.golden_submit("mimo", case, Sampling(8), embeddings), embeddings
        )
        assert answer.token_ids == entry["other_window"]["greedy_token_ids"]
        torch.testing.assert_close(
            logits[0], goldens.tensors("mimo")[entry["other_window"]["logits"]], atol=1e-3, rtol=0
        )
