import json

import pytest
import torch
from safetensors.torch import load_file

from encoder_service.towers.moonvit import MoonVit
from tests.encoder_service.towers.loading import assert_within, load_media, load_tower, open_checkpoint
from tests.paths import KIMI

TENSORS = load_file(KIMI / "expected.safetensors")
CASES = {
    case["name"]: case["messages"]
    for case in json.loads((KIMI / "cases.json").read_text())
    if f"{case['name']}.embeddings" in TENSORS
}
CHECKPOINT = open_checkpoint(KIMI)


def media(name):
    parts = [part for message in CASES[name] if isinstance(message["content"], list) for part in message["content"]]
    files = [(part["type"].removesuffix("_url"), part[part["type"]]["url"]) for part in parts if part["type"] != "text"]
    return [unit for kind, file in files for unit in load_media(CHECKPOINT, kind, KIMI / file, alpha="discard")]


@pytest.fixture(scope="module")
def tower(device):
    return load_tower(MoonVit, CHECKPOINT, device)


@pytest.mark.parametrize("name", CASES)
def test_each_unit_alone_matches_golden(tower, name):
    units = media(name)
    grids = TENSORS[f"{name}.grid_thws"].tolist()
    assert [list(tower.patcher.grid(unit)) for unit in units] == grids
    raster = [
        tower.patcher([unit]).view(frames * rows // 2, columns // 2, 2, 2, -1).transpose(1, 2).reshape(-1, 3, 14, 14)
        for unit, (frames, rows, columns) in zip(units, grids, strict=True)
    ]
    patches = torch.cat(raster).cpu()
    assert_within(patches[TENSORS[f"{name}.pixel_rows"]], TENSORS[f"{name}.pixel_values"], 1e-6)
    assert_within(patches.sum((2, 3)), TENSORS[f"{name}.pixel_sums"], 1e-3)
    assert_within([tower([unit])[0] for unit in units], TENSORS[f"{name}.embeddings"], 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_everything_in_one_batch_matches_golden(device, dtype, tolerance):
    rows = load_tower(MoonVit, CHECKPOINT, device, dtype)([unit for name in CASES for unit in media(name)])
    assert_within(rows, torch.cat([TENSORS[f"{name}.embeddings"] for name in CASES]), tolerance)
