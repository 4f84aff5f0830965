import io

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from processors import base
from protocol.units import MediaError
from tests.paths import MEDIA, SMOLVLM
from tests.processors.media import load_all, make_processor, plan, save, units_of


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
    calls, decode, processor = [], base.decode_image, make_processor("smolvlm")
    monkeypatch.setattr(base, "decode_image", lambda *arguments: calls.append(1) or decode(*arguments))
    assert len(load_all(processor, plan(processor, "image", MEDIA / "photos/astronaut.jpg", detail="high"))) == 17
    assert len(calls) == 1


def test_video_text(processor):
    frame = "<fake_token_around_image><global-img>" + "<image>" * 64 + "<fake_token_around_image>"
    assert text_of(plan(processor, "video", MEDIA / "clip.mp4")) == (
        "You are provided the following series of four frames from a 0:00:04 [H:MM:SS] video.\n"
        + "".join(f"\nFrame from 00:0{second}:{frame}" for second in range(4))
        + "\n\n"
    )


@pytest.mark.parametrize("options", [{"min_pixels": 1000}, {"max_pixels": 1000}, {"use_audio_in_video": True}])
def test_options_that_cannot_be_honoured_are_named(processor, options):
    with pytest.raises(MediaError, match=next(iter(options))):
        plan(processor, "video", MEDIA / "clip.mp4", **options)
