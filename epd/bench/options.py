"""What `epd bench` sends, how fast, and where its report goes."""

import json
import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from protocol.errors import SetupError

KINDS = ("text", "image", "video", "audio")


@dataclass(frozen=True)
class WorkloadOptions:
    num_prompts: Annotated[int, "Requests to time."] = 100
    mix: Annotated[str, "Shares of text, image, video and audio requests, such as text:3,image:1."] = "text"
    input_len: Annotated[int, "Tokens of a text prompt; words, where the prompt goes as a chat message."] = 128
    output_len: Annotated[int, "Tokens asked of each answer."] = 128
    media_per_request: Annotated[int, "Files in each image, video or audio request."] = 1
    distinct_media: Annotated[int | None, "Take turns on this many files of a kind. By default none repeats."] = None
    image_size: Annotated[str, "WIDTHxHEIGHT of an image."] = "512x512"
    image_detail: Annotated[Literal["auto", "low", "high"] | None, "The `detail` of each image part."] = None
    video_size: Annotated[str, "WIDTHxHEIGHT of a video."] = "640x360"
    media_seconds: Annotated[float, "The length of a video or a recording."] = 4.0
    extra_body: Annotated[str | None, "A JSON object merged into each request."] = None
    seed: Annotated[int | None, "Repeats a run's requests. By default a new one, so that no cache has seen them."] = (
        None
    )

    def __post_init__(self) -> None:
        _check_positive(self, "num_prompts", "input_len", "output_len", "media_per_request", "distinct_media")
        _check_positive(self, "media_seconds")
        if self.seed is not None and self.seed < 0:
            raise SetupError(f"--seed must be at least 0, not {self.seed}.")
        self.shares(), self.size("image"), self.size("video"), self.extras()

    def shares(self) -> dict[str, float]:
        return _pairs("--mix", self.mix, KINDS, default="1")

    def size(self, kind: str) -> tuple[int, int]:
        text = self.image_size if kind == "image" else self.video_size
        if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
            raise SetupError(f"--{kind}-size must be like 640x360, each side under 10,000, not {text!r}.")
        width = int(match[1])
        height = int(match[2])
        if kind == "video" and (width % 2 or height % 2):
            raise SetupError(f"--video-size must have even sides, not {text}.")
        return width, height

    def extras(self) -> dict[str, Any]:
        try:
            extras = json.loads(self.extra_body or "{}")
        except ValueError as error:
            raise SetupError(f"--extra-body is not JSON: {error}.") from None
        if not isinstance(extras, dict):
            raise SetupError("--extra-body must be a JSON object.")
        return extras


@dataclass(frozen=True)
class BenchOptions:
    request_rate: Annotated[float | None, "Requests a second, as Poisson arrivals. By default all are due at once."] = (
        None
    )
    max_concurrency: Annotated[int | None, "The most requests in flight. By default there is no limit."] = None
    num_warmups: Annotated[int, "Untimed requests of each kind, sent first."] = 1
    silence_timeout: Annotated[float, "Seconds of silence after which a request has failed."] = 600.0
    goodput: Annotated[str, "Milliseconds of ttft, tpot and e2el within which a request counts as good."] = (
        "ttft:2000,tpot:100"
    )
    output_json: Annotated[str | None, "Write the report, with a row for each request, to this file."] = None
    plot: Annotated[str | None, "Draw the run in this .png, .svg or .pdf file."] = None

    def __post_init__(self) -> None:
        _check_positive(self, "request_rate", "max_concurrency", "silence_timeout")
        if self.num_warmups < 0:
            raise SetupError(f"--num-warmups must be at least 0, not {self.num_warmups}.")
        if self.plot and not self.plot.endswith((".png", ".svg", ".pdf")):
            raise SetupError(f"--plot must end in .png, .svg or .pdf, not {self.plot!r}.")
        self.limits_ms()

    def limits_ms(self) -> dict[str, float]:
        return _pairs("--goodput", self.goodput, ("ttft", "tpot", "e2el"))


def _check_positive(options: object, *names: str) -> None:
    for name in names:
        if (value := getattr(options, name)) is not None and not value > 0:
            raise SetupError(f"--{name.replace('_', '-')} must be above 0, not {value}.")


def _pairs(flag: str, text: str, names: tuple[str, ...], default: str = "") -> dict[str, float]:
    pairs = {}
    for pair in text.split(","):
        name, _, number = pair.strip().partition(":")
        try:
            pairs[name] = float(number or default)
        except ValueError:
            pairs[name] = math.nan
        if name not in names or not 0 < pairs[name] < math.inf:
            raise SetupError(f"{flag} takes NAME:NUMBER above 0, with names from {', '.join(names)}, not {pair!r}.")
    return pairs
