import io
import json
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil
from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor
from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
from transformers.video_utils import VideoMetadata

from processors.media import pages
from protocol.units import MediaError
from tests.paths import MEDIA, SMOLVLM
from tests.processors.media.files import decode_plainly, load_all, make_processor, make_video, plan, save, units_of

FENCE, WHOLE = "<fake_token_around_image>", "<global-img>"


@pytest.fixture(scope="module")
def processor():
    return make_processor("smolvlm")


@pytest.fixture(scope="module")
def oracle():
    # Built by hand, since `from_pretrained` wants torchvision in some releases.
    images, tokenizer = SmolVLMImageProcessorPil.from_pretrained(SMOLVLM), AutoTokenizer.from_pretrained(SMOLVLM)
    return Idefics3Processor(images, tokenizer, image_seq_len=64)


def text_of(layout):
    return "".join(piece if isinstance(piece, str) else "<image>" * piece.count for piece in layout.pieces)


def noise(width, height):
    return save(Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)), "BMP")


@pytest.mark.parametrize("detail", ["high", "low"])
@pytest.mark.parametrize("source", ["photos/cat.jpg", "thin_strip.png", (301, 777), (513, 2050)], ids=str)
def test_tiles_and_ids_equal_transformers(processor, oracle, source, detail):
    data = (MEDIA / source).read_bytes() if isinstance(source, str) else noise(*source)
    image = Image.open(io.BytesIO(data)).convert("RGB")
    plain = {"do_image_splitting": detail == "high", "do_rescale": False, "do_normalize": False}
    expected = oracle(text="<image>", images=[image], **plain)
    layout = plan(processor, "image", data, detail=detail)
    assert oracle.tokenizer(text_of(layout))["input_ids"] == list(expected["input_ids"][0])
    tiles = np.concatenate([pixels.frames for pixels in load_all(processor, layout)])
    np.testing.assert_array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0])


@pytest.mark.parametrize(
    ("size", "options", "num_tiles"),
    [
        ((512, 512), {}, 1),
        ((640, 427), {}, 3),
        ((1100, 600), {}, 7),
        ((4032, 3024), {}, 13),
        ((4032, 3024), {"max_pixels": 4 * 512 * 512}, 5),
    ],
)
def test_auto_uses_only_the_tiles_that_cover_the_image(processor, size, options, num_tiles):
    assert len(units_of(plan(processor, "image", save(Image.new("1", size), "PNG"), **options))) == num_tiles


def test_tiles_share_one_decode(monkeypatch):
    calls, decode, processor = [], pages.decode_image, make_processor("smolvlm")
    monkeypatch.setattr(pages, "decode_image", lambda *arguments: calls.append(1) or decode(*arguments))
    assert len(load_all(processor, plan(processor, "image", MEDIA / "photos/astronaut.jpg", detail="high"))) == 17
    assert len(calls) == 1


@pytest.mark.parametrize(("count", "rate"), [(1, 30), (25, 10), (100, Fraction(30_000, 1001)), (330, 5), (400, 3)])
def test_video_frames_and_text_equal_transformers(processor, count, rate):
    """Its two classes need torchvision, so their methods are called on stand-ins."""
    data = make_video("mp4", "libx264", {"preset": "ultrafast"}, count, rate)
    metadata = VideoMetadata(count, float(rate), duration=float(count / rate))
    sampling = json.loads(Path(hf_hub_download(SMOLVLM, "preprocessor_config.json")).read_text())["video_sampling"]
    indices = SmolVLMVideoProcessor.sample_frames(None, metadata, sampling["max_frames"], sampling["fps"])
    metadata.frames_indices = indices
    tokens = SimpleNamespace(image_token="<image>", fake_image_token=FENCE, global_image_token=WHOLE, image_seq_len=64)
    inputs = {"pixel_values": np.empty((1, len(indices))), "video_metadata": [metadata]}
    layout = plan(processor, "video", data)
    assert text_of(layout) == SmolVLMProcessor.replace_video_token(tokens, inputs, 0)
    frames, units = decode_plainly(data), units_of(layout)
    for index, unit in list(zip(indices, units, strict=True))[::9]:
        expected = Image.fromarray(frames[index][1]).resize((512, 512), Image.Resampling.LANCZOS)
        np.testing.assert_array_equal(processor.load(unit, layout.sources[unit.source]).frames[0], expected)


@pytest.mark.parametrize("options", [{"min_pixels": 1000}, {"max_pixels": 1000}, {"use_audio_in_video": True}])
def test_options_that_cannot_be_honoured_are_named(processor, options):
    with pytest.raises(MediaError, match=next(iter(options))):
        plan(processor, "video", MEDIA / "clip.mp4", **options)
