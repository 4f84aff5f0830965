"""Tells from a file's bytes what it is, for a file that comes without a part type."""

from typing import Literal

from av.stream import Disposition

from processors.media.container import NOT_MEDIA, open_container
from processors.media.frames import split_frames
from processors.media.image_files import NOT_AN_IMAGE, open_file
from processors.media.pdf import is_pdf
from processors.options import MediaLimits
from protocol.units import MediaError, Modality

Kind = Modality | Literal["document"]

UNKNOWN = "The file is not an image, a video, a recording or a PDF, or it is cut short."


def find_kind(data: bytes) -> Kind:
    """An animated GIF counts as a video, and a recording's cover does not."""
    if not data:
        raise MediaError("The file is empty.")
    if is_pdf(data):
        return "document"
    if split_frames(data):
        return "video"
    try:
        with open_file(data) as image:
            is_moving = image.format == "GIF" and getattr(image, "is_animated", False)
            return "video" if is_moving else "image"
    except MediaError as error:
        unknown = UNKNOWN if str(error) == NOT_AN_IMAGE else str(error)
    except Exception:  # Pillow knew the format, and its readers raise many kinds of error on damaged files
        return "image"
    try:
        with open_container(data, "video", MediaLimits.max_image_pixels) as container:
            is_moving = any(not stream.disposition & Disposition.attached_pic for stream in container.streams.video)
    except MediaError as error:
        raise MediaError(unknown if str(error) == NOT_MEDIA["video"] else str(error)) from None
    return "video" if is_moving else "audio"
