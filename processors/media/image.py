"""Still images, as a viewer shows them: upright, in 8-bit sRGB, with nothing transparent."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms

from processors.media.colour import from_gamma, to_standard
from processors.media.image_files import lacks_only_end_marker, open_file
from processors.media.recipes import Size
from processors.options import Alpha, MediaLimits
from protocol.units import MediaError

MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory by the side, however thin the picture is.
WHITE_IS_ZERO = 0  # among TIFF's photometric interpretations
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
    with open_image(data, limits) as image:
        return upright_size(image.size, _orientation(image))


def decode_image(data: bytes, alpha: Alpha, limits: MediaLimits, directory: int = 0) -> Image.Image:
    """`directory` is where a TIFF describes the page that is wanted, unless that is its first."""
    with open_image(data, limits, directory) as image:
        orientation = _orientation(image)  # before loading, which can find metadata that the probe did not see
        try:
            image.load()
        except OSError:
            if not lacks_only_end_marker(data, image):
                raise
            return decode_image(data + b"\xff\xd9", alpha, limits)
        return turn_upright(to_rgb(image, alpha), orientation)


def probe_plain_jpeg(data: bytes, limits: MediaLimits) -> tuple[Size, int] | None:
    """The upright size and orientation of a whole baseline JPEG in sRGB, which any decoder reads alike; else None."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    with open_image(data, limits) as image:
        info = image.info
        orientation = _orientation(image)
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


def resize(image: Image.Image, size: Size, resample: Image.Resampling) -> Image.Image:
    """One axis at a time, in the order of Pillow 13, so that every machine gets the same pixels.

    Each pass rounds to bytes, and earlier versions of Pillow take the width first for a tall image too.
    """
    width, height = size
    takes_height_first = image.height - height > max(0, 2 * (image.width - width))
    halfway = (image.width, height) if takes_height_first else (width, image.height)
    for step in (halfway, size):
        if image.size != step:
            image = image.resize(step, resample)
    return image


def to_rgb(image: Image.Image, alpha: Alpha) -> Image.Image:
    profile = image.info.get("icc_profile")
    codes = image.info.get("nclx_profile")
    gamma = None if "srgb" in image.info else image.info.get("gamma")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    opacity = None
    if image.has_transparency_data:
        opaque_mode = "L" if image.mode in ("L", "LA") else "RGB"
        image = image.convert(f"{opaque_mode}A")
        opacity = image.getchannel("A")
        image = image.convert(opaque_mode)
    if profile:
        if image.mode not in ("RGB", "L", "CMYK"):
            image = image.convert("RGB")
        image = _to_srgb(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if codes and not profile:
        image = to_standard(image, codes["color_primaries"], codes["transfer_characteristics"])
    elif gamma and not profile:
        image = from_gamma(image, gamma)
    if opacity is None or alpha == "discard":
        return image
    return Image.composite(image, Image.new("RGB", image.size, alpha), opacity)


@contextmanager
def open_image(data: bytes, limits: MediaLimits, directory: int = 0) -> Iterator[Image.Image]:
    try:
        image = open_file(data, directory)
        check_size(image.size, limits)
        # Pillow would take an orientation from XMP. Browsers do not, and editors leave a stale one there.
        image.info.pop("xmp", None)
        yield image
    except (MediaError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise many kinds of error on damaged files
        raise MediaError("The image is damaged or cut short.") from error


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    with suppress(Exception):  # viewers show a picture whose metadata is damaged
        exif = Image.Exif()
        exif.load(image.info.get("exif", b""))
        if (orientation := exif.get(ExifTags.Base.Orientation)) in TURNS:
            return int(orientation)
    return 1


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales deep grey, which Pillow would clip. Floats and 32-bit integers do not state their range."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0)
    peak = float(values.max())
    if image.mode == "F":  # filters overshoot white, and sensors have hot pixels
        peak = min(peak, float(np.percentile(values, 99.9)) / 2) or peak
    white = next((level for level in (1, 255, 65535) if peak <= level), float(values.max()))
    if image.mode.startswith("I;16"):
        white = 65535
    levels = (values * (255 / white)).clip(0, 255).round().astype(np.uint8)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        levels = 255 - levels  # as Pillow does itself up to 8 bits
    grey = Image.fromarray(levels)
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    with suppress(OSError, ImageCms.PyCMSError):  # viewers ignore a profile that is damaged or for other channels
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image
