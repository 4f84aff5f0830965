"""What the server allows of media, and what one request asks of it."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

Alpha = Literal["white", "discard"]


@dataclass(frozen=True)
class MediaLimits:
    max_media_bytes: Annotated[int, "The largest media file, however it arrives."] = 1 << 30
    max_image_pixels: Annotated[int, "The most pixels in an image or a video frame, before resizing."] = 128_000_000
    max_video_frames: Annotated[int, "The most frames sampled from a video. Longer ones are sampled more thinly."] = (
        3600
    )
    max_video_seconds: Annotated[float, "The longest video."] = 7200.0
    max_audio_seconds: Annotated[float, "The longest recording or sound track."] = 3600.0
    media_fetch_timeout: Annotated[float, "Seconds allowed for downloading one media URL."] = 60.0
    media_fetch_redirects: Annotated[int, "The most redirects followed for one media URL."] = 5
    allowed_media_network: Annotated[
        tuple[str, ...], "A non-public address or network that media URLs may reach, such as 10.0.0.0/8."
    ] = ()
    allowed_local_media_path: Annotated[str | None, "A folder whose files may be named by file: URLs."] = None


class MediaOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part's `detail` and the request's `mm_processor_kwargs`. None leaves the choice to the checkpoint."""

    detail: Literal["auto", "low", "high"] = "auto"
    fps: float | None = None
    max_frames: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    use_audio_in_video: bool | None = None
    alpha: Alpha = "white"
