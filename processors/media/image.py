"""Still images, as a viewer shows them: upright, in 8-bit sRGB, with nothing transparent."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from processors.media.colour import to_standard
from processors.media.recipes import Size
from processors.options import Alpha, MediaLimits
from protocol.units import MediaError

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.MAX_IMAGE_PIXELS = None  # `check_size` applies the server's own limit
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # damaged metadata is no news for the log

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
NOT_AN_IMAGE = "The data is not a JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF image, or it is cut short."
MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory by the side, however thin the picture is.
TURNS = {  # by EXIF orientation; from 5 on they swap the sides
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def probe_image(data: bytes, limits: MediaLimits) -> Size:
    """The upright size, from the header alone."""
    with _open(data, limits) as image:
        return upright_size(image.size, _orientation(image))


def decode_image(data: bytes, alpha: Alpha, limits: MediaLimits) -> Image.Image:
    with _open(data, limits) as image:
        orientation = _orientation(image)  # before loading, which can find metadata that the probe did not see
        image.load()
        return turn_upright(to_rgb(image, alpha), orientation)


def probe_plain_jpeg(data: bytes, limits: MediaLimits) -> tuple[Size, int] | None:
    """The upright size and orientation of a whole baseline JPEG in sRGB, which any decoder reads alike; else None."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    with _open(data, limits) as image:
        info, orientation = image.info, _orientation(image)
        components = [layer[:3] for layer in getattr(image, "layer", ())]  # each one's number and sampling
        is_ycc = components in ([(1, *luma), (2, 1, 1), (3, 1, 1)] for luma in ((1, 1), (2, 1), (2, 2)))
        if not is_ycc or info.get("adobe_transform", 1) != 1 or info.get("progressive"):
            return None
        if (profile := info.get("icc_profile")) and _to_srgb(dot := Image.new("RGB", (1, 1)), profile) is not dot:
            return None
        return upright_size(image.size, orientation), orientation


def check_size(size: Size, limits: MediaLimits) -> None:
    width, height = size
    if min(size) < 1:
        raise MediaError("The picture has no pixels.")
    if width * height > limits.max_image_pixels:
        raise MediaError(
            f"The picture is {width} x {height}, over the limit of {limits.max_image_pixels:,} pixels "
            "(--max-image-pixels)."
        )
    if max(size) > MAX_SIDE:
        raise MediaError(f"The picture is {width} x {height}, over the limit of {MAX_SIDE:,} pixels on a side.")


def upright_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(TURNS[orientation]) if orientation in TURNS else image


def to_rgb(image: Image.Image, alpha: Alpha) -> Image.Image:
    profile, codes = image.info.get("icc_profile"), image.info.get("nclx_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    opacity = None
    if image.has_transparency_data:
        grey = image.mode in ("L", "LA")
        image = image.convert("LA" if grey else "RGBA")
        opacity, image = image.getchannel("A"), image.convert("L" if grey else "RGB")
    if profile:
        image = _to_srgb(image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB"), profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if codes and not profile:
        image = to_standard(image, codes["color_primaries"], codes["transfer_characteristics"])
    if opacity is None or alpha == "discard":
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), opacity)


@contextmanager
def _open(data: bytes, limits: MediaLimits) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        check_size(image.size, limits)
        yield image
    except (MediaError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise MediaError(NOT_AN_IMAGE) from None
    except Exception as error:  # Pillow's readers raise many kinds of error on damaged files
        raise MediaError("The image is damaged or cut short.") from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    with suppress(Exception):  # viewers show a picture whose metadata is damaged
        # The base class reads only the header, where PNG's own method would decode the picture.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in TURNS:
            return int(orientation)
    return 1


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow would clip. Floats and 32-bit integers do not state their range."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0)
    peak = float(values.max())
    white = 65535 if image.mode.startswith("I;16") else next((n for n in (1, 255, 65535) if peak <= n), peak)
    grey = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that is damaged or for other channels
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image
