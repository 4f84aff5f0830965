"""Opens an image file with Pillow, as leniently as viewers do, or says why it cannot be opened."""

import io
import re
import warnings
import zlib
from contextlib import suppress
from typing import Any

import av
import pillow_heif
from PIL import Image, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from protocol.units import MediaError

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.MAX_IMAGE_PIXELS = None  # `check_size` applies the server's own limit
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # damaged metadata is no news for the log

FORMATS = ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")  # and PNG
NOT_AN_IMAGE = "The data is not a JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or AVIF image, or it is cut short."
PNG = b"\x89PNG\r\n\x1a\n"
SIGNATURES = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP", re.DOTALL)
MAX_PROFILE_BYTES = 32 << 20
BIG_TIFF = 43  # the version that has 64-bit offsets
TIFF_COLOURS = {0: "grey", 1: "grey", 2: "RGB", 3: "palette", 5: "CMYK", 6: "YCbCr", 8: "Lab"}
TIFF_NUMBERS = {2: "signed", 3: "float"}


def open_file(data: bytes, directory: int = 0) -> Image.Image:
    if data.startswith(PNG):
        return _Png(io.BytesIO(data))
    try:
        image = Image.open(_TiffFrom(data, directory) if directory else io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise MediaError(_explain(data)) from None
    # Pillow does not pass on an AVIF's colour codes. The picture's own come before those of any gain map.
    if image.format == "AVIF" and (codes := re.search(rb"colrnclx\0(.)\0(.)", data[: 1 << 16], re.DOTALL)):
        image.info["nclx_profile"] = _colour_codes(ord(codes[1]), ord(codes[2]))
    return image


def lacks_only_end_marker(data: bytes, image: Image.Image) -> bool:
    """Pillow refuses such a JPEG, and given a marker it would fill in whatever else is missing. FFmpeg can tell."""
    if image.format not in ("JPEG", "MPO") or data.endswith(b"\xff\xd9"):
        return False
    if image.info.get("progressive"):  # the last scan must be one that completes its coefficients
        scan = data.rfind(b"\xff\xda") + 2
        end = scan + int.from_bytes(data[scan : scan + 2], "big")
        if end > len(data) or data[end - 2] != 63 or data[end - 1] & 15:
            return False
    decoder = av.CodecContext.create("mjpeg", "r")
    decoder.options = {"err_detect": "explode", "max_pixels": str(2 * (image.width + 64) * (image.height + 64))}
    decoder.thread_count = 1
    packet = av.Packet(len(data))
    packet.update(data)
    try:
        return bool(decoder.decode(packet))
    except av.FFmpegError:
        return False


class _Chunks(PngImagePlugin.PngStream):
    """A PNG's metadata, which Pillow refuses if it is large or has a wrong checksum. It never spoils the picture."""

    def crc(self, cid: bytes, data: bytes) -> None:
        if cid[:1].islower():
            self.crc_skip(cid, data)
        else:
            super().crc(cid, data)

    def call(self, cid: bytes, pos: int, length: int) -> bytes:
        if cid not in (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"cICP"):
            return super().call(cid, pos, length)
        assert self.fp is not None
        data = self.fp.read(length)
        if cid == b"cICP" and len(data) == 4:
            self.im_info["nclx_profile"] = _colour_codes(data[0], data[1])
        if cid == b"iCCP":
            with suppress(zlib.error):
                deflated = data.partition(b"\0")[2][1:]
                self.im_info["icc_profile"] = zlib.decompressobj().decompress(deflated, MAX_PROFILE_BYTES)
        if "nclx_profile" in self.im_info:  # which comes first, by the standard
            self.im_info.pop("icc_profile", None)
        return data


class _Png(PngImagePlugin.PngImageFile):
    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, PngImagePlugin.PngStream):
            value = _Chunks(value.fp)  # type: ignore[arg-type]
        super().__setattr__(name, value)


class _TiffFrom(io.BytesIO):
    """A TIFF whose header leads to a later page. To seek that page, Pillow would read the tags of all before it."""

    def __init__(self, data: bytes, directory: int) -> None:
        super().__init__(data)
        width = 8 if BIG_TIFF in data[2:4] else 4  # of the header's first half, and of the offset that is its second
        self._header = data[:width] + directory.to_bytes(width, "little" if data.startswith(b"II") else "big")

    def read(self, size: int | None = -1, /) -> bytes:
        header = self._header[self.tell() :]
        data = super().read(size)
        return header[: len(data)] + data[len(header) :]


def _colour_codes(primaries: int, transfer: int) -> dict[str, int]:
    """In the form that pillow-heif gives them."""
    return {"color_primaries": primaries, "transfer_characteristics": transfer}


def _explain(data: bytes) -> str:
    if data.startswith(b"%PDF"):
        return "The data is not an image but a PDF. Send it as a file part."
    if data.startswith((b"II*\0", b"MM\0*")):
        with suppress(Exception):  # the tags are damaged too
            return _explain_tiff(data)
    elif (found := SIGNATURES.search(data[:1024])) and found.start():
        return f"The data is not an image as it stands: {found.start()} stray bytes come before the image's header."
    return NOT_AN_IMAGE


def _explain_tiff(data: bytes) -> str:
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[:8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    bits = tags[TiffImagePlugin.BITSPERSAMPLE][0]
    numbers = TIFF_NUMBERS.get(tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0], "integer")
    colours = TIFF_COLOURS.get(tags[TiffImagePlugin.PHOTOMETRIC_INTERPRETATION], "colour")
    extra = " with alpha or further channels" if tags.get(TiffImagePlugin.EXTRASAMPLES) else ""
    return f"A TIFF of {bits}-bit {numbers} {colours}{extra} cannot be read, or it is cut short. Save it as a PNG."
