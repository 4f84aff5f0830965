"""Each Qwen architecture in each layout of its files, against transformers. Needs no reference folder."""

import pytest
import torch

from protocol.errors import SetupError
from protocol.generation import Sampling, Submit
from tests.llm_service import engines
from tests.llm_service.models.made import FP8, Made, _quantise, prompt_of
from tests.llm_service.models.made_qwen import ARCHITECTURES, matrices_of, random_model, rope, save, stacked


def check(made, device):
    engine, prompt = engines.start(made.folder, device, max_num_batched_tokens=29), prompt_of(70)
    answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(6)))
    torch.testing.assert_close(logits, made.logits(prompt, answer.token_ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_as_transformers_saves_it(architecture, tmp_path, device):
    model = random_model(architecture)
    model.save_pretrained(tmp_path, save_original_format=architecture != "Qwen2_5_VL")
    check(Made(tmp_path, model), device)


@pytest.mark.parametrize("width", [64, 96, 128], ids=["square gate_up", "oblong", "square down"])
@pytest.mark.parametrize(("architecture", "transposed"), [("Qwen3VLMoe", True), ("Qwen3_5Moe", False)])
def test_experts_stacked_as_published(architecture, transposed, width, tmp_path, device):
    model = random_model(architecture, moe_intermediate_size=width)
    check(save(model, tmp_path, stacked(dict(matrices_of(model)), transposed=transposed)), device)


@pytest.mark.parametrize("architecture", ["Qwen3VLMoe", "Qwen3_5Moe"])
def test_block_fp8_as_published(architecture, tmp_path, device):
    """Qwen3-VL's experts stay stacked, with their scales transposed too. Qwen3.5's are stored apart."""
    model = random_model(architecture, moe_intermediate_size=256)
    exact = dict(matrices_of(model))
    stored = _quantise(exact, r"layers.*(_proj|in_proj_qkv|in_proj_z)\.weight")
    for name, matrix in matrices_of(model):
        matrix.copy_(exact[name])
    check(save(model, tmp_path, stacked(stored, transposed=True) if "VL" in architecture else stored, **FP8), device)


def test_dense_layers_among_sparse_ones(tmp_path, device):
    model = random_model("Qwen3VLMoe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])
    check(save(model, tmp_path, dict(matrices_of(model))), device)


@pytest.mark.parametrize(("architecture", "share"), [("Qwen2_5_VL", 1.0), ("Qwen3VL", 1.0), ("Qwen3_5", 0.25)])
def test_yarn(architecture, share, tmp_path, device):
    """The publisher's recipe for a longer context."""
    sections = ARCHITECTURES[architecture][0]["rope_parameters"]["mrope_section"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model = random_model(architecture, **rope(sections, partial_rotary_factor=share, **yarn))
    check(save(model, tmp_path, dict(matrices_of(model))), device)


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("Qwen2_5_VL", "use_sliding_window", True),
        ("Qwen3VL", "attention_bias", True),
        ("Qwen3VLMoe", "norm_topk_prob", False),
        ("Qwen3_5", "attn_output_gate", False),
        ("Qwen3_5", "output_gate_type", "sigmoid"),
        ("Qwen3_5", "layer_types", ["sliding_attention", "full_attention"]),
    ],
)
def test_a_variant_is_refused_by_its_key(architecture, key, value, tmp_path, device):
    model = random_model(architecture)
    save(model, tmp_path, dict(matrices_of(model)))
    with pytest.raises(SetupError, match=key):
        engines.start(tmp_path, device, overrides={"text_config": {key: value}})
