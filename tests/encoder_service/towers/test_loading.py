import json
import shutil

import pytest
import torch

from encoder_service.towers.base import load_towers
from processors.base import load_processor
from processors.options import MediaLimits
from protocol.errors import SetupError
from tests.encoder_service.towers.loading import open_checkpoint
from tests.paths import KIMI, MIMO_CHECKPOINT


def test_only_the_towers_shards_are_needed(tmp_path, device):
    shutil.copytree(KIMI, tmp_path / "model", ignore=shutil.ignore_patterns("model-0000[1-4]-*"))
    assert list(load_towers(open_checkpoint(tmp_path / "model"), device, torch.float32)) == ["vision"]


@pytest.mark.parametrize(
    ("model", "change", "named"),
    [
        (KIMI, {"vision_config": {"vt_num_hidden_layers": 2}}, "does not explain: vision_tower.encoder.blocks.2"),
        (KIMI, {"vision_config": {"vt_num_hidden_layers": 4}}, "blocks.3.wqkv.weight is missing"),
        (MIMO_CHECKPOINT, {"vision_config": {"use_sink": False}}, "does not explain: visual.blocks.1.attn.sinks"),
        (MIMO_CHECKPOINT, {"audio_config": {"speech_vocab_size": "41"}}, "speech_embeddings.0.weight has shape"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(model, change, named, device):
    with pytest.raises(SetupError, match=named):
        load_towers(open_checkpoint(model, hf_overrides=json.dumps(change)), device, torch.float32)


@pytest.mark.parametrize(("model", "named"), [(KIMI, "only for MiMo"), (MIMO_CHECKPOINT, "needs a Hopper GPU")])
def test_fp8_is_refused_where_it_cannot_run(model, named):
    with pytest.raises(SetupError, match=named):
        load_towers(open_checkpoint(model, vision_fp8=True), torch.device("cpu"), torch.bfloat16)


def test_an_fp8_encoder_pairs_only_with_an_fp8_language_service():
    checkpoints = (open_checkpoint(MIMO_CHECKPOINT, vision_fp8=fp8) for fp8 in (False, True))
    exact, fast = (load_processor(checkpoint, "bfloat16", MediaLimits()).fingerprint for checkpoint in checkpoints)
    assert exact != fast


@pytest.mark.parametrize(("name", "hidden"), [("mimo-v2.5", 4096), ("kimi-k2.5", 7168)])
def test_random_towers_run_at_published_sizes(reference, name, hidden, device):
    checkpoint = open_checkpoint(reference / "models/published" / name, load_format="dummy")
    for tower in load_towers(checkpoint, device, torch.bfloat16).values():
        [rows] = tower([tower.blank(4096 if device.type == "cuda" else 16)])
        assert rows.shape[1] == hidden
        assert 0.01 < rows.float().std() < 100
