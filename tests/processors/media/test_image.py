import io
import zlib

import numpy as np
import PIL
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from processors.media.image import decode_image, probe_image, resize
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import save

LIMITS = MediaLimits()


def decode(data, alpha="white"):
    return np.asarray(decode_image(data, alpha, LIMITS))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_every_orientation_is_applied_once(format, orientation):
    stored = Image.open(MEDIA / "card.png").convert("RGB").reduce(4)
    exif = stored.getexif()
    exif[0x0112] = orientation
    expected = ImageOps.exif_transpose(stored)
    data = (
        save(stored, format, exif=exif.tobytes(), quality=95) if format != "TIFF" else save(stored, format, exif=exif)
    )
    assert probe_image(data, LIMITS) == expected.size
    assert np.abs(decode(data) - np.asarray(expected, float)).mean() < 4


def test_wide_colours_named_by_a_heic_container_are_converted():
    # CSS Color 4 gives sRGB's red as display-p3(0.9175, 0.2003, 0.1387).
    tags = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6, "full_range_flag": 1}
    data = save(Image.new("RGB", (64, 64), (234, 51, 35)), "HEIF", quality=-1, chroma=444, **tags)
    assert decode(data)[9, 9].tolist() == pytest.approx([255, 0, 0], abs=14)


def test_a_side_is_limited_however_few_the_pixels():
    with pytest.raises(MediaError, match="on a side"):
        probe_image(save(Image.new("1", (3_000_000, 1)), "PNG"), LIMITS)


def test_probing_does_not_decode(monkeypatch):
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    monkeypatch.delattr(Image.Image, "load")
    assert probe_image((MEDIA / "card.png").read_bytes(), LIMITS) == (384, 256)


@pytest.mark.parametrize(
    ("mode", "colour", "options"),
    [
        ("RGBA", (9, 9, 9, 0), {}),
        ("LA", (9, 0), {}),
        ("RGB", (9, 9, 9), {"transparency": (9, 9, 9)}),
        ("L", 9, {"transparency": 9}),
        ("I;16", 9 * 257, {"transparency": 9 * 257}),
    ],
)
def test_transparency_goes_over_white_unless_discarded(mode, colour, options):
    data = save(Image.new(mode, (2, 2), colour), "PNG", **options)
    assert (decode(data) == 255).all() and (decode(data, "discard") == 9).all()


@pytest.mark.parametrize("values", [np.full((2, 2), 100 * 257, order) for order in ("<u2", ">u2", "<i4")])
def test_deep_grey_is_scaled(values):
    assert (decode(save(Image.fromarray(values), "TIFF")) == 100).all()


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored():
    # sRGB with its red and blue primaries exchanged, so that stored red is shown blue.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    assert ImageCms.getProfileDescription(io.BytesIO(profile)).startswith("sBGR")
    red = Image.new("RGB", (2, 2), "red")
    assert decode(save(red, "PNG", icc_profile=profile))[0, 0].tolist() == [0, 0, 255]
    assert decode(save(red, "PNG", icc_profile=profile[:50]))[0, 0].tolist() == [255, 0, 0]


def noise(width, height):
    return Image.fromarray((np.arange(height * width * 3) ** 2 % 251).astype(np.uint8).reshape(height, width, 3))


def test_a_tall_image_is_resized_alike_by_every_version_of_pillow():
    """The checksum is of Pillow 13.0.0's own resize. That of 12.3.0 differs."""
    assert zlib.crc32(resize(noise(37, 811), (20, 448), Image.Resampling.BICUBIC).tobytes()) == 0xFDBAFA0E


@pytest.mark.skipif(int(PIL.__version__.split(".")[0]) < 13, reason="earlier versions of Pillow have another order")
@pytest.mark.parametrize("resample", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
def test_resizing_equals_pillow_s(resample):
    for *source, width, height in np.random.default_rng(0).integers(1, 40, (1000, 4)).tolist():
        image = noise(*source)
        assert resize(image, (width, height), resample) == image.resize((width, height), resample)
