import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from processors.families.kimi import sample_frames, timestamp
from tests.paths import KIMI, MEDIA
from tests.processors.media.files import load_all, make_processor, plan, save, units_of

CASES = [case for case in json.loads((KIMI / "cases.json").read_text()) if not case["name"].startswith("text")]
SIZES = json.loads((KIMI / "size_cases.json").read_text())


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    """A processor with the published limits."""
    folder = tmp_path_factory.mktemp("kimi")
    shutil.copy(KIMI / "config.json", folder)
    settings = json.loads((KIMI / "preprocessor_config.json").read_text())
    settings["media_proc_cfg"].update(in_patch_limit=16384, in_patch_limit_each_frame=4096, patch_limit_on_one_side=512)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return make_processor(folder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_pixels_and_grids_match(case):
    processor, expected = make_processor("kimi"), safe_open(KIMI / "expected.safetensors", "np").get_tensor
    grids, sums, num_rows = [], [], 0
    for part in case["messages"][0]["content"]:
        if (kind := part["type"]) == "text":
            continue
        layout = plan(processor, kind.removesuffix("_url"), KIMI / part[kind]["url"], alpha="discard")
        num_rows += sum(unit.num_rows for unit in units_of(layout))
        for pixels in load_all(processor, layout):
            count, height, width, _ = pixels.frames.shape
            padded = np.pad(pixels.frames, [(0, 0), (0, pixels.height - height), (0, pixels.width - width), (0, 0)])
            grids.append([count, pixels.height // 14, pixels.width // 14])
            patches = (padded / 127.5 - 1).reshape(-1, 14, pixels.width // 14, 14, 3)
            sums.append(patches.sum(axis=(1, 3)).reshape(-1, 3))
    assert grids == expected(f"{case['name']}.grid_thws").tolist()
    assert num_rows == case["prompt_token_ids"].count(533)
    np.testing.assert_allclose(np.concatenate(sums), expected(f"{case['name']}.pixel_sums"), rtol=0, atol=1e-3)


@pytest.mark.parametrize("case", SIZES["images"], ids=lambda case: f"{case['width']}x{case['height']}")
def test_image_sizes_under_the_published_limits(full_size, case):
    layout = plan(full_size, "image", save(Image.new("1", (case["width"], case["height"])), "PNG"))
    (pixels,) = load_all(full_size, layout)
    assert [pixels.frames.shape[2], pixels.frames.shape[1]] == case["resized_wh"]
    assert [pixels.height // 14, pixels.width // 14] == case["grid_hw"]
    assert units_of(layout)[0].num_rows == case["tokens"]


@pytest.mark.parametrize("case", SIZES["videos"], ids=lambda case: f"{case['frames']} frames")
def test_frame_indices_and_timestamps(case):
    indices = sample_frames(case["frames"], case["fps"], fps=2, max_frames=3600)
    assert indices == case["frame_indices"]
    assert [timestamp(index / case["fps"]) for index in indices[::4]] == case["timestamps"]


def test_each_chunk_follows_its_time(full_size):
    pieces = plan(full_size, "video", MEDIA / "clip.mp4").pieces
    text = "".join(piece if isinstance(piece, str) else f"[{piece.count}]" for piece in pieces)
    chunk = "<|media_begin|>video<|media_content|>[108]<|media_end|>"
    assert text == f"00:00:00.000{chunk}00:00:02.266{chunk}"


@pytest.mark.parametrize("options", [{"detail": "low"}, {"max_pixels": 512 * 512}])
def test_a_request_can_lower_the_resolution(full_size, options):
    (pixels,) = load_all(full_size, plan(full_size, "image", save(Image.new("1", (2000, 500)), "PNG"), **options))
    assert pixels.frames.shape == (1, 256, 1024, 3)
