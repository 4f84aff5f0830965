"""What `epd serve` starts beside the language service, and what every command logs."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(frozen=True)
class LaunchOptions:
    encoders: Annotated[int, "Encoder processes to start. With 0 the language service encodes locally."] = 1


@dataclass(frozen=True)
class LogOptions:
    log_level: Annotated[Literal["debug", "info", "warning", "error"], "The least severe messages to show."] = "info"
