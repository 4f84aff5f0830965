"""Which JPEGs the GPU takes, and that it shows them as Pillow does."""

import io
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps

from encoder_service.jpeg import GpuJpegs, _import_decoder, turn_upright
from processors.base import load_processor
from processors.media.image import probe_plain_jpeg
from processors.options import MediaLimits, MediaOptions
from protocol.units import MediaError
from tests.encoder_service.test_encoder import WAIT, start
from tests.encoder_service.towers.loading import open_checkpoint, units_of
from tests.modeling.kernels.twins import needs_gpu
from tests.paths import KIMI, MEDIA, MIMO_CHECKPOINT

PHOTO = Image.open(MEDIA / "photos/coffee.jpg").resize((701, 467))


def jpeg(image=PHOTO, orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(file := io.BytesIO(), "JPEG", exif=exif, quality=90, **options)
    return file.getvalue()


def profile(name):
    return (
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        .tobytes()
        .replace("sRGB".encode("utf-16-be"), name.encode("utf-16-be"))
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_frames_are_turned_as_pillow_turns_them(orientation):
    data = jpeg(PHOTO.resize((9, 5)), orientation)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert probe_plain_jpeg(data, MediaLimits()) == (expected.size, orientation)
    stored = torch.from_numpy(np.array(Image.open(io.BytesIO(data))))
    assert np.array_equal(turn_upright(stored, orientation), expected)


def test_only_whole_baseline_srgb_files_are_plain():
    plain = [jpeg(subsampling=kind) for kind in (0, 1, 2)] + [jpeg(icc_profile=profile("sRGB"))]
    others = [jpeg(PHOTO.convert(mode)) for mode in ("L", "CMYK")]
    others += [jpeg(progressive=True), jpeg(keep_rgb=True), jpeg(icc_profile=profile("Wide")), jpeg()[:-500]]
    others.append((MEDIA / "card.png").read_bytes())
    assert [probe_plain_jpeg(data, MediaLimits()) for data in plain] == [(PHOTO.size, 1)] * len(plain)
    assert [probe_plain_jpeg(data, MediaLimits()) for data in others] == [None] * len(others)


@pytest.fixture(scope="module")
def load(device):
    """Gives a file's pixels from the GPU, or None, and from the processor."""
    pytest.importorskip("torchvision")
    jpegs = GpuJpegs.start(torch.cuda.default_stream(device), MediaLimits())

    def load(model, data):
        processor = load_processor(open_checkpoint(model), "bfloat16", MediaLimits())
        [(unit, _)] = units_of(processor.plan("image", data, MediaOptions()))
        return jpegs.load(processor.read_recipe(unit), data), processor.load(unit, data)

    return load


@needs_gpu
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_gpu_gives_the_planned_size_and_nearly_the_same_pixels(load, orientation):
    found, expected = load(MIMO_CHECKPOINT, jpeg(orientation=orientation, subsampling=orientation % 3))
    assert (found.frames.shape, found.height, found.width) == (expected.frames.shape, expected.height, expected.width)
    error = np.abs(found.frames.cpu().numpy().astype(int) - expected.frames)
    assert error.mean() < 1


@needs_gpu
def test_a_picture_that_pillow_must_resize_stays_on_the_cpu(load):
    assert load(KIMI, jpeg())[0] is None


@needs_gpu
def test_an_encoder_uses_the_gpu_and_outlives_damaged_files():
    pytest.importorskip("torchvision")
    with start(MIMO_CHECKPOINT, dtype="bfloat16") as encoder:

        def encode(data):
            [work] = units_of(encoder.processor.plan("image", data, MediaOptions()))
            return work, torch.frombuffer(encoder.submit(*work, "a").result(WAIT).data, dtype=torch.bfloat16).float()

        whole, random = jpeg(orientation=6), np.random.default_rng(0)
        with pytest.raises(MediaError, match="cut short"):
            encode(whole[:-5000])
        for place in random.integers(1000, len(whole) - 1000, 20):
            with suppress(MediaError):
                encode(whole[:place] + random.bytes(place % 400) + whole[place + 400 :])
        work, rows = encode(whole)
        assert encoder._decode(*work).frames.is_cuda
        [expected] = encoder.towers["vision"]([encoder.processor.load(*work)])
        assert torch.cosine_similarity(rows, expected.flatten().float().cpu(), 0) > 0.999


def test_a_missing_torchvision_is_logged_once(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torchvision.io", None)
    _import_decoder.cache_clear()
    assert [GpuJpegs.start(None, MediaLimits()) for _ in range(3)] == [None] * 3
    _import_decoder.cache_clear()
    assert caplog.text.count("`gpu-jpeg` extra") == 1
