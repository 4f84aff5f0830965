"""Each text family in each layout of its files, against transformers. Needs no reference folder."""

import statistics

import pytest
import torch

from protocol.generation import Sampling, Submit
from tests.llm_service import engines
from tests.llm_service.models.made import prompt_of

LAYOUTS = ["mimo-fused", "mimo-fused-fp8", "mimo-split-fp8", "mimo-requantised", "m2", "text01", "text01-hf"]
V2_6 = "mimo-fused-fp8-mxfp4"


@pytest.mark.parametrize("name", [*LAYOUTS, V2_6])
def test_float32(made, name, device):
    model = made(name)
    engine = engines.start(model.folder, device, max_num_batched_tokens=29)
    for prompt in (prompt_of(1), prompt_of(70)):
        answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(8)))
        torch.testing.assert_close(logits, model.logits(prompt, answer.token_ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["mimo-fused-fp8", "mimo-split-fp8", V2_6, "m2", "text01"])
def test_bfloat16_is_as_close_as_transformers_in_bfloat16(made, name, device):
    """On a GPU, FP8 weights stay packed. The bound is the goldens': twice the median of the oracle's own error."""
    model, prompt, answer = made(name), prompt_of(40), prompt_of(32, seed=1)
    exact = model.logits(prompt, answer)
    theirs = model.in_bfloat16().logits(prompt, answer)
    engine = engines.start(model.folder, device, "bfloat16")
    ours = engines.forced_logits(engine, Submit("a", prompt, [], Sampling(len(answer))), answer)
    error, noise = (statistics.median((logits - exact).abs().amax(1).tolist()) for logits in (ours, theirs))
    assert error < 2 * noise
