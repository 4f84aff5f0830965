"""Scales of an FP8 KV cache.

Keys and values are made larger by powers of two, and what reads them smaller. The model is the same, but its cache
overflows FP8 unless it is scaled, and with the right scales it rounds exactly as the original's does.
"""

import json

import pytest
import torch

from protocol.errors import SetupError
from protocol.generation import Sampling, Submit
from tests.llm_service import engines
from tests.llm_service.models.made import prompt_of, tensors_of, write
from tests.paths import KIMI, MIMO_CHECKPOINT

FACTORS = [2048.0, 512.0, 8192.0, 1024.0]  # for each layer


def logits_of(folder, device, cache="fp8", **options):
    engine, answer = engines.start(folder, device, kv_cache_dtype=cache, **options), prompt_of(4, seed=1)
    return engines.forced_logits(engine, Submit("a", prompt_of(40), [], Sampling(4)), answer)


def enlarged_mimo(folder, names=(), value_ratio=1):
    tensors = tensors_of(MIMO_CHECKPOINT)
    for layer, factor in enumerate(FACTORS):
        prefix, factors = f"model.layers.{layer}.self_attn.", (factor, factor * value_ratio)
        for stored, reader, by in zip("kv", "qo", factors, strict=True):
            tensors[f"{prefix}{stored}_proj.weight"] *= by
            tensors[f"{prefix}{reader}_proj.weight"] /= by
        for name, by in zip(names, factors, strict=False):
            tensors[prefix + name] = torch.tensor([by] if layer % 2 else by)
    return write(folder, json.loads((MIMO_CHECKPOINT / "config.json").read_text()), tensors)


def scales_file(folder, *ranks):
    by_rank = {str(rank): dict(enumerate(scales)) for rank, scales in enumerate(ranks)}
    (path := folder / "scales.json").write_text(json.dumps({"kv_cache": {"scaling_factor": by_rank}}))
    return str(path)


@pytest.fixture(scope="module")
def original(device):
    return logits_of(MIMO_CHECKPOINT, device)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_without_scales_the_cache_saturates(tmp_path, device, original):
    logits = logits_of(enlarged_mimo(tmp_path), device)
    assert logits.isfinite().all() and (logits - original).abs().max() > 1


@pytest.mark.parametrize(
    "names",
    [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("attn.k_scale", "attn.v_scale"), ("kv_scale",)],
)
def test_scales_from_the_checkpoint(tmp_path, device, original, names):
    assert_same(logits_of(enlarged_mimo(tmp_path, names, value_ratio=len(names) ** 4), device), original)


def test_a_cache_in_the_models_dtype_ignores_them(tmp_path, device, original):
    exact = logits_of(MIMO_CHECKPOINT, device, "auto")
    assert_same(logits_of(enlarged_mimo(tmp_path, ("k_scale", "v_scale")), device, "auto"), exact)
    assert (exact - original).abs().max() > 0.01


def test_a_file_replaces_the_checkpoints_and_its_largest_rank_counts(tmp_path, device, original):
    folder = enlarged_mimo(tmp_path)
    tensors = tensors_of(folder) | {f"model.layers.{layer}.self_attn.kv_scale": torch.tensor(3.0) for layer in range(4)}
    write(folder, json.loads((folder / "config.json").read_text()), tensors)
    path = scales_file(tmp_path, [*FACTORS[:2], 1, 1], [1, 1, *FACTORS[2:]])
    assert_same(logits_of(folder, device, quantization_param_path=path), original)


@pytest.mark.parametrize("ranks", [[], [FACTORS[:3]], [[1, 1, 0, 1]], [[1, 1, "a", 1]]])
def test_a_file_that_lacks_a_layers_scale_is_refused(tmp_path, device, ranks):
    with pytest.raises(SetupError, match="positive scale for each of 4 layers"):
        logits_of(MIMO_CHECKPOINT, device, quantization_param_path=scales_file(tmp_path, *ranks))


def test_a_latent_takes_the_keys_scale(tmp_path, device):
    tensors, config = tensors_of(KIMI), json.loads((KIMI / "config.json").read_text())
    text = config["text_config"]
    for layer, factor in enumerate(FACTORS[:3]):
        prefix = f"language_model.model.layers.{layer}.self_attn."
        queries = tensors[f"{prefix}q_b_proj.weight"].unflatten(0, (text["num_attention_heads"], -1))
        tensors[f"{prefix}kv_a_layernorm.weight"] *= factor
        tensors[f"{prefix}kv_b_proj.weight"] /= factor
        tensors[f"{prefix}kv_a_proj_with_mqa.weight"][text["kv_lora_rank"] :] *= factor
        queries[:, text["qk_nope_head_dim"] :] /= factor
        tensors |= {f"{prefix}{part}_proj.{part}_scale": torch.tensor(factor) for part in "kv"}
    assert_same(logits_of(write(tmp_path, config, tensors), device), logits_of(KIMI, device))
