"""MiniMax-Text-01's shared MLP. transformers lacks it, so the test adds one to its layers."""

import json

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError
from protocol.generation import Sampling, Submit
from tests.llm_service import engines, groups
from tests.llm_service.models.made import make, prompt_of, tensors_of, write
from tests.llm_service.parallel.test_replays import NCCL

SUBMIT = Submit("a", prompt_of(40), [], Sampling(6, logprobs=0))


def with_shared_mlp(folder, widths, **settings):
    made = make("text01", folder)
    tensors, hidden = tensors_of(folder), made.oracle.config.hidden_size
    for index, layer in enumerate(made.oracle.model.layers):
        if not (width := widths[index] if isinstance(widths, list) else widths):
            continue
        layer.shared_mlp = LlamaMLP(LlamaConfig(hidden_size=hidden, intermediate_size=width, num_attention_heads=1))
        layer.coefficient = torch.nn.Linear(hidden, 1, bias=False)
        for name, value in layer.named_parameters(f"model.layers.{index}"):
            if name.split(".")[3] in ("shared_mlp", "coefficient"):
                tensors[name] = value.data.normal_(0, 1.5 * value.shape[1] ** -0.5)

        def mix(_, inputs, routed, layer=layer):
            logit = layer.coefficient(inputs[0])
            c = logit.sigmoid() if settings.get("shared_moe_mode") == "sigmoid" else logit.softmax(-1)
            return routed * (1 - c) + layer.shared_mlp(inputs[0]) * c

        layer.mlp.register_forward_hook(mix)
    config = json.loads((folder / "config.json").read_text())
    write(folder, config | {"shared_intermediate_size": widths} | settings, tensors)
    return made


def answer(engine, golden=None):
    (found,) = engines.run(engine, [SUBMIT])
    return found.token_ids, [logprob.value for logprob in found.logprobs]


@pytest.mark.parametrize(
    ("widths", "settings"),
    [(24, {}), (24, {"shared_moe_mode": "sigmoid"}), ([16, 0, 40, 0], {"shared_moe_mode": "sigmoid"})],
)
def test_logits(widths, settings, tmp_path, device):
    made = with_shared_mlp(tmp_path, widths, **settings)
    made.check(SUBMIT.token_ids, *answer(engines.start(tmp_path, device, max_num_batched_tokens=29)))


def test_ranks_share_it(tmp_path):
    made = with_shared_mlp(tmp_path, [16, 0, 40, 0], shared_moe_mode="sigmoid")
    found = groups.on_every_golden(ParallelLayout(tp=2, ep=2, **NCCL), answer, only=["mimo"], model=tmp_path)
    made.check(SUBMIT.token_ids, *found["mimo"])


@pytest.mark.parametrize("change", [{"shared_moe_mode": "tanh"}, {"shared_intermediate_size": -8}])
def test_a_variant_is_refused_by_its_key(change, tmp_path, device):
    with_shared_mlp(tmp_path, 24)
    with pytest.raises(SetupError, match=next(iter(change))):
        engines.start(tmp_path, device, overrides=change)
