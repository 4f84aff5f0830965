"""Images that viewers show are read, whatever else is wrong with their files."""

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from processors.media.image import decode_image
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import save

PHOTO = Image.open(MEDIA / "photos/cat.jpg").reduce(3)


def read(data):
    return np.asarray(decode_image(data, "white", MediaLimits()), int)


def png_with(kind, contents, image=PHOTO):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(kind, contents)
    return save(image, "PNG", pnginfo=chunks)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}])
def test_a_jpeg_may_lack_its_end_marker_but_not_its_rows(options):
    data = save(PHOTO, "JPEG", **options)
    np.testing.assert_array_equal(read(data[:-2]), read(data))
    with pytest.raises(MediaError, match="cut short"):
        read(data[:-300])


def test_a_png_is_read_whatever_its_metadata():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("workflow", "x" * 3_000_000, zip=True)
    noted = png_with(b"tEXt", b"Title\0a cat")
    for data in (
        save(PHOTO, "PNG", pnginfo=chunks),
        save(PHOTO, "PNG", icc_profile=bytes(3_000_000)),
        noted.replace(b"a cat", b"a dog"),  # which spoils its checksum
    ):
        np.testing.assert_array_equal(read(data), PHOTO)


@pytest.mark.parametrize(("gamma", "expected"), [(100_000, 188), (45_455, 128)])
def test_a_png_s_gamma_is_applied(gamma, expected):
    """Half of the light is 188 in sRGB."""
    assert read(png_with(b"gAMA", gamma.to_bytes(4), Image.new("L", (2, 2), 128))).max() == expected


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_an_orientation_in_xmp_is_ignored(format):
    stale = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    np.testing.assert_array_equal(read(save(PHOTO, format, xmp=stale)), read(save(PHOTO, format)))


def test_a_few_floats_above_one_do_not_darken_the_rest():
    values = np.full((50, 50), 0.8, np.float32)
    values[0, 0] = 1.3
    assert np.median(read(save(Image.fromarray(values), "TIFF"))) == 204


def test_stray_bytes_before_an_image_are_named():
    with pytest.raises(MediaError, match="4 stray bytes"):
        read(b"\r\n\r\n" + save(PHOTO, "PNG"))
