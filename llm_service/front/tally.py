"""Where one request's work went: its `epd` block."""

from dataclasses import dataclass, field
from typing import Literal

Origin = Literal["remote", "local", "cached", "skipped"]
ORIGINS: tuple[Origin, ...] = ("remote", "local", "cached", "skipped")  # the most work first
STAGES = ("fetch", "plan", "encode_wait", "queue", "prefill", "decode")


@dataclass
class Tally:
    timings_ms: dict[str, float] = field(default_factory=lambda: dict.fromkeys(STAGES, 0.0))
    origins: dict[bytes, Origin] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # for the client: what of its files the model does not get
    finish_reason: str | None = None  # set by a reader that ends the answer itself, as at a stop string

    @property
    def units(self) -> dict[str, int]:
        origins = list(self.origins.values())
        return {origin: origins.count(origin) for origin in ORIGINS}

    def count(self, key: bytes, origin: Origin) -> None:
        """A unit counts once, under the most work that it cost, however often it was needed."""
        self.origins[key] = min(origin, self.origins.get(key, origin), key=ORIGINS.index)
