"""The text-only goldens of the optional reference folder, in the engine alone."""

import json
import shutil
import statistics

import pytest
import torch

from protocol.generation import Sampling, Submit
from tests.goldens import TEXT_GOLDENS, text_cases
from tests.llm_service import engines


def check_float32(folder, device, model=None, **options):
    engine, (cases, tensors) = engines.start(model or folder, device, **options), text_cases(folder)
    for _ in range(2):  # the second time, after a prefix hit
        for case in cases:
            answer, logits = engines.last_logits(engine, Submit("a", case["prompt_token_ids"], [], Sampling(16)))
            assert answer.token_ids == case["greedy_token_ids"]
            torch.testing.assert_close(logits, tensors[f"{case['name']}.steps"], atol=1e-3, rtol=0)
    assert answer.progress.num_cached_tokens == (len(case["prompt_token_ids"]) - 1) // 16 * 16


@pytest.mark.parametrize("name", TEXT_GOLDENS)
def test_float32(name, reference, device):
    check_float32(reference / "golden" / name, device)


def test_the_hf_dialect_of_text_01(reference, device, tmp_path):
    folder = reference / "golden" / "minimax-text-01-tiny"
    for file in folder.glob("model*"):
        shutil.copyfile(file, tmp_path / file.name)
    shutil.copyfile(folder / "config_hf_dialect.json", tmp_path / "config.json")
    assert "attn_type_list" not in json.loads((tmp_path / "config.json").read_text())
    check_float32(folder, device, tmp_path, max_num_batched_tokens=100)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("name", TEXT_GOLDENS)
def test_low_precision(name, kv_cache_dtype, reference, device):
    """On a GPU, FP8 weights stay packed. The expected tokens are fed back, as each golden's README asks."""
    folder, errors = reference / "golden" / name, []
    engine, (cases, tensors) = (
        engines.start(folder, device, "bfloat16", kv_cache_dtype=kv_cache_dtype),
        text_cases(folder),
    )
    for case in cases:
        submit = Submit("a", case["prompt_token_ids"], [], Sampling(16))
        logits = engines.forced_logits(engine, submit, case["greedy_token_ids"])
        errors += (logits - tensors[f"{case['name']}.steps"]).abs().amax(1).tolist()
    bound = 2 * TEXT_GOLDENS[name][kv_cache_dtype]
    print(f"{name} with {kv_cache_dtype} KV: median {statistics.median(errors):.3f}, bound {bound}")
    assert len(errors) == 80 and statistics.median(errors) < bound
