"""Whole models whose weights stay packed, as they do on a GPU: through the twins, and through the Triton kernels."""

import pytest
import torch

from llm_service.models.layers import mimo_qkv
from modeling.kernels import dispatch
from modeling.loading import quantised
from protocol.errors import SetupError
from protocol.generation import Sampling, Submit
from tests import goldens
from tests.llm_service import engines
from tests.llm_service.models.made import prompt_of
from tests.paths import KIMI


@pytest.fixture
def stays_packed(monkeypatch):
    for module in (quantised, mimo_qkv):
        monkeypatch.setattr(module, "usable", lambda matrix, weights: matrix)


@pytest.fixture(params=["torch", "triton"])
def kernels(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(dispatch, "_FORCED", request.param)


def formats_of(engine):
    return {layer.gate_up.format for layer in engine.executor.runner.model.expert_layers}


def test_kimis_golden_holds_with_int4_experts(device, stays_packed, kernels):
    engine = engines.start(KIMI, device, enforce_eager=True)
    assert formats_of(engine) == {"int4"}
    case = min(goldens.cases("kimi"), key=lambda case: len(case.prompt_token_ids))
    embeddings = {}
    submit = engines.golden_submit("kimi", case, Sampling(2), embeddings)
    _, logits = engines.last_logits(engine, submit, embeddings)
    torch.testing.assert_close(logits, goldens.tensors("kimi")[f"{case.name}.step_logits"][:2], atol=1e-3, rtol=0)


def test_block_fp8_matches_transformers(made, device, stays_packed, kernels):
    model = made("mimo-fused-fp8")
    engine = engines.start(model.folder, device, enforce_eager=True)
    assert formats_of(engine) == {"fp8"}
    prompt = prompt_of(14)
    answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(2)))
    torch.testing.assert_close(logits, model.logits(prompt, answer.token_ids), atol=1e-3, rtol=0)


def test_fp8_activations_round_a_long_step_and_no_short_one(made, device, stays_packed):
    model = made("mimo-fused-fp8")
    engine = engines.start(model.folder, device, fp8_activations=True, enforce_eager=True)

    def error(length):
        prompt = prompt_of(length, seed=length)
        answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(1)))
        exact = model.logits(prompt, answer.token_ids)
        return (logits - exact).norm() / exact.norm()

    assert error(8) < 1e-4
    assert 1e-3 < error(70) < 0.08  # the bound of one layer's output in the kernels' tests


def test_fp8_activations_are_refused_for_other_weights(device):
    with pytest.raises(SetupError, match="needs experts in whole FP8 blocks"):
        engines.start(KIMI, device, fp8_activations=True)
