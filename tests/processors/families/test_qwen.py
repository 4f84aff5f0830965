import json
import shutil

import pytest

from protocol.units import MediaError
from tests.processors.media.files import make_processor, make_video, plan, units_of

CLIP = make_video("mp4", "libx264", count=80, size=(320, 240))


def rows(processor, modality, file, **options):
    return [unit.num_rows for unit in units_of(plan(processor, modality, file, **options))]


@pytest.mark.parametrize(
    ("modality", "least", "most"),
    [("image", 1024, 12_000), ("image", 40_000, 61_440), ("video", 4096, 40_000), ("video", 4096, 700_000)],
)
def test_a_requests_size_acts_as_the_checkpoints_own_would(reference, tmp_path, modality, least, most):
    folder = reference / "golden/qwen3-vl-tiny"
    name = "preprocessor_config.json" if modality == "image" else "video_preprocessor_config.json"
    settings = json.loads((folder / name).read_text()) | {"size": {"shortest_edge": least, "longest_edge": most}}
    edited = shutil.copytree(folder, tmp_path / "edited", copy_function=shutil.copyfile)
    (edited / name).write_text(json.dumps(settings))
    file = folder / "image_187x131.png" if modality == "image" else CLIP

    asked = rows(make_processor(folder), modality, file, **{f"{modality}_areas": (least, most)})
    assert asked == rows(make_processor(edited), modality, file) != rows(make_processor(folder), modality, file)


@pytest.mark.parametrize("golden", ["qwen2.5-vl-tiny", "qwen3-vl-tiny"])
def test_no_size_makes_a_unit_larger_than_the_checkpoint_allows(reference, golden):
    processor = make_processor(reference / "golden" / golden)
    image = reference / "golden/qwen3-vl-tiny/image_371x263.png"
    huge = (10**9, 10**9)
    assert max(rows(processor, "image", image, image_areas=huge)) <= 72
    assert max(rows(processor, "video", CLIP, video_areas=huge)) <= 72


def test_another_family_refuses_size():
    with pytest.raises(MediaError, match="max_pixels"):
        plan(make_processor("mimo"), "video", CLIP, video_areas=(None, 4096))
