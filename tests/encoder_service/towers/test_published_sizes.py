"""The GPU's fast paths against the float32 twins, with random weights at the published sizes."""

import json
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.towers import load, pictures
from encoder_service.towers.siglip import Siglip
from modeling.kernels import dispatch
from processors.inputs import Samples
from tests.encoder_service.towers.loading import load_tower, open_checkpoint
from tests.modeling.kernels.twins import assert_rows_close, needs_gpu

pytestmark = needs_gpu

# A graph with padding, a smaller batch over what that one left in the buffers, and one too large for any graph.
BATCHES = [[(30, 44), (2, 2), (18, 10)], [(6, 22)], [(50, 70), (34, 26)]]


def twin(monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "_FORCED", "torch")
        return run()


@pytest.mark.parametrize(
    ("model", "options", "tolerance"), [("mimo", {}, 0.03), ("kimi", {}, 0.03), ("mimo", {"vision_fp8": True}, 0.2)]
)
def test_vision_agrees_with_the_twin(monkeypatch, model, options, tolerance):
    fast, exact = load(model, "vision", batch_cost=4096, **options), load(model, "vision", torch.float32, 0)
    batches = [pictures(grids, fast.patcher.size) for grids in BATCHES]
    expected = twin(monkeypatch, lambda: [torch.cat(exact(batch)) for batch in batches])
    found = [torch.cat(fast(batch)).float() for batch in batches]
    assert_rows_close(torch.cat(found), torch.cat(expected), tolerance)


def test_siglip_agrees_with_the_twin(monkeypatch, tmp_path, device):
    vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    (tmp_path / "config.json").write_text(json.dumps({"vision_config": vision, "text_config": {}, "scale_factor": 4}))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    checkpoint = open_checkpoint(tmp_path, load_format="dummy")
    fast, exact = (load_tower(Siglip, checkpoint, device, dtype) for dtype in ("bfloat16", "float32"))
    for count in 3, 5:  # from a graph, and too many for one
        tiles = pictures([(32, 32)] * count, 16)
        expected = twin(monkeypatch, partial(exact, tiles))
        assert_rows_close(torch.cat(fast(tiles)).float(), torch.cat(expected), 0.03)


def test_audio_agrees_with_the_twin(monkeypatch):
    """Codes flip in bfloat16, so the two stages are compared apart."""
    fast, exact = load("mimo", "audio"), load("mimo", "audio", torch.float32, 0)
    noise = np.random.default_rng(0).normal(0, 0.1, 60 * 24000).astype(np.float32)
    mels = [exact.log_mel(Samples(noise)), exact.log_mel(Samples(noise[:50_000]))]
    features = twin(monkeypatch, lambda: exact.tokenizer.features(mels, [False, True]))
    assert_rows_close(torch.cat(fast.tokenizer.features(mels, [False, True])).float(), torch.cat(features), 0.03)
    codes = twin(monkeypatch, lambda: [exact.tokenizer.quantise(rows) for rows in features])
    same = torch.cat([exact.tokenizer.quantise(rows) for rows in features]) == torch.cat(codes)
    assert same.all(1).float().mean() > 0.99  # a padded product may break a tie the other way
    expected = twin(monkeypatch, lambda: exact.encoder(codes))
    assert_rows_close(torch.cat(fast.encoder(codes)).float(), torch.cat(expected), 0.03)


def test_the_largest_image_needs_under_two_gibibytes():
    tower = load("mimo", "vision")
    batch = pictures([(128, 256)], tower.patcher.size)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert tower(batch)[0].isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 2 << 30


@pytest.mark.parametrize("model", ["mimo", "kimi"])
def test_a_new_size_compiles_nothing(monkeypatch, model):
    from triton import knobs

    tower, compiled = load(model, "vision"), []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    for grids in [*BATCHES, [(2, 2)], [(2, 4)] * 33, [(66, 66)], [(130, 130)]]:
        tower(pictures(grids, tower.patcher.size))
    assert not compiled
