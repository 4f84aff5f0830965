"""Messages, their parts and tools, in the form that chat templates read. Every protocol is translated into it."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from processors.options import Alpha

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Uuid = Annotated[str, Meta(max_length=1024)]
Rate = Annotated[float, Meta(ge=1e-3, le=1000)]
FrameCount = Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 leaves it to the sampling


class Link(Struct, forbid_unknown_fields=True):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None
    format: str | None = None  # not read: the bytes choose the decoder


class Recording(Struct):
    data: str  # base64. Its `format` is not read: the bytes choose the decoder


class ProcessorKwargs(Struct, kw_only=True, forbid_unknown_fields=True):
    """For a whole request. A picture's part may also have them, and its own come first."""

    fps: Rate | None = None
    max_frames: Count | None = None
    min_pixels: Count | None = None
    max_pixels: Count | None = None
    use_audio_in_video: bool | None = None
    alpha: Alpha | None = None
    num_frames: FrameCount | None = None
    do_sample_frames: bool | None = None
    image_areas: tuple[Count | None, Count | None] | None = None
    video_areas: tuple[Count | None, Count | None] | None = None


class TextPart(Struct, tag="text"):
    text: str


class MediaPart(ProcessorKwargs, kw_only=True):
    uuid: Uuid | None = None  # the client's name for the data. With no data, the part means what was sent under it


class ImagePart(MediaPart, tag="image_url"):
    image_url: Link | str


class VideoPart(MediaPart, tag="video_url"):
    video_url: Link | str


class FramesPart(MediaPart, tag="video"):
    video: str | Annotated[list[str], Meta(min_length=1)]  # the URL of each frame, or of a whole video


class AudioPart(Struct, tag="audio_url", forbid_unknown_fields=True):
    audio_url: Link | str
    uuid: Uuid | None = None


class RecordingPart(Struct, tag="input_audio", forbid_unknown_fields=True):
    input_audio: Recording
    uuid: Uuid | None = None


class File(Struct, forbid_unknown_fields=True):
    """A PDF, an image, a video or a recording: the bytes tell which."""

    file_id: str | None = None
    file_data: str | None = None  # base64, or a data URL
    file_url: str | None = None
    filename: str | None = None  # not read, nor is `format`
    format: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None


class FilePart(MediaPart, tag="file"):
    file: File

    def __post_init__(self) -> None:
        num_given = sum(map(bool, (self.file.file_id, self.file.file_data, self.file.file_url)))
        if num_given > 1 or not (num_given or self.uuid):
            raise ValueError("A file takes one of file_id, file_data and file_url")


Part = TextPart | ImagePart | VideoPart | FramesPart | AudioPart | RecordingPart | FilePart


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:/-]+$", max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, tag="function"):
    function: Function


class Name(Struct):
    name: str


class NamedChoice(Struct, tag="function"):
    function: Name


class Invocation(Struct):
    name: str
    arguments: str | dict[str, Any] = ""

    def __post_init__(self) -> None:
        if isinstance(self.arguments, str):
            self.arguments = _as_object(self.arguments)


class ToolCall(Struct, tag="function"):
    function: Invocation
    id: str = ""


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # another name for the same
    tool_call_id: str | None = None
    tool_calls: list[ToolCall] | None = None

    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content if isinstance(part, TextPart))
        return self.content or ""


def _as_object(arguments: str) -> str | dict[str, Any]:
    """A history keeps whatever a model once wrote, so a cut-off call must not fail every later turn."""
    if arguments.strip() in ("", "null"):
        return "{}"
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        return {"arguments": arguments}
    return arguments
