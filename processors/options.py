"""What the server allows of media, and what one request asks of it."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from protocol.errors import SetupError
from protocol.units import MediaError

MAX_FPS = 1000  # which takes every frame
UNCOUNTED = -1  # as in vLLM, whose model then samples frames by its own rule

Areas = tuple[int | None, int | None]  # the least and the most pixels
Level = Annotated[int, msgspec.Meta(ge=0, le=255)]
Alpha = Literal["white", "discard"] | tuple[Level, Level, Level]  # or the RGB colour that transparency is laid on


@dataclass(frozen=True)
class MediaLimits:
    max_media_bytes: Annotated[int, "The largest media file, however it arrives."] = 2_000_000_000
    max_request_media_bytes: Annotated[int, "The most that one request's files and decoded sound may total."] = 4 << 30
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
    max_document_pages: Annotated[int, "The most pages in a PDF or a TIFF."] = 500
    max_page_seconds: Annotated[float, "The CPU time allowed for drawing one page of a PDF."] = 5.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith("max_") and not value > 0:
                raise SetupError(f"--{name.replace('_', '-')} must be above 0.")
        if self.max_image_pixels >= 1 << 31:
            raise SetupError(f"--max-image-pixels must be below {1 << 31}.")
        for network in self.allowed_media_network:
            try:
                ipaddress.ip_network(network, strict=False)
            except ValueError:
                raise SetupError(f"--allowed-media-network {network} must be like 10.0.0.7 or 10.0.0.0/8.") from None
        if (folder := self.allowed_local_media_path) and not Path(folder).expanduser().is_dir():
            raise SetupError(f"--allowed-local-media-path {folder} is not a folder. Create it, or name another.")

    def check_file_size(self, num_bytes: int) -> None:
        if num_bytes > self.max_media_bytes:
            raise MediaError(f"The file is larger than {self.max_media_bytes:,} bytes (--max-media-bytes).")


class MediaOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A part's `detail` and the request's `mm_processor_kwargs`. None leaves the choice to the checkpoint."""

    detail: Literal["auto", "low", "high"] = "auto"
    fps: float | None = None
    max_frames: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    use_audio_in_video: bool | None = None
    alpha: Alpha = "white"
    num_frames: int | None = None  # that many, evenly spread, or UNCOUNTED
    do_sample_frames: bool | None = None  # False takes every frame
    image_areas: Areas | None = None  # Qwen's `size`, in place of the one in the checkpoint's preprocessor config
    video_areas: Areas | None = None

    def check(self, limits: MediaLimits) -> None:
        ceilings = {
            "fps": MAX_FPS,
            "max_frames": limits.max_video_frames,
            "min_pixels": limits.max_image_pixels,
            "max_pixels": 1 << 40,
        }
        if self.num_frames != UNCOUNTED:
            ceilings["num_frames"] = limits.max_video_frames
        for name, ceiling in ceilings.items():
            value = getattr(self, name)
            if value is not None and not 0 < value <= ceiling:
                raise MediaError(f"{name} must be above 0 and at most {ceiling}.")

    def as_rate(self, limits: MediaLimits) -> "MediaOptions":
        """The same choice of frames in terms of `fps` and `max_frames`, by which every family samples."""
        most = self.max_frames or limits.max_video_frames
        if self.num_frames and self.num_frames != UNCOUNTED:
            most = min(most, self.num_frames)
        elif self.do_sample_frames is not False:
            return self
        return msgspec.structs.replace(self, fps=self.fps or MAX_FPS, max_frames=most)
