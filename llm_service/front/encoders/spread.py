"""Local encoding on every rank of this host, with each unit going to the least busy."""

from concurrent.futures import Future
from contextlib import ExitStack, closing
from copy import copy
from dataclasses import replace

import torch
from prometheus_client import CollectorRegistry, Counter

from encoder_service.encoder import Encoder
from encoder_service.options import EncoderOptions
from modeling.loading.checkpoint import Checkpoint
from processors.options import MediaLimits
from protocol.units import Encoded, Unit


class SpreadEncoder:
    def __init__(
        self,
        checkpoint: Checkpoint,
        devices: list[torch.device],
        limits: MediaLimits,
        options: EncoderOptions,
        registry: CollectorRegistry,
    ) -> None:
        """The cache's budget is shared out."""
        options = replace(options, embedding_cache_mb=-(-options.embedding_cache_mb // len(devices)))
        with ExitStack() as stack:
            self._encoders = [
                stack.enter_context(closing(Encoder(_on(checkpoint, device), limits, options, fallback=True)))
                for device in devices
            ]
            for encoder in self._encoders:
                encoder.reserve()
            self.close = stack.pop_all().close
        self._units = Counter("epd_local_units", "Units given to each rank's towers.", ["rank"], registry=registry)
        self._last_rank = -1

    @property
    def fault(self) -> str | None:
        return next((encoder.fault for encoder in self._encoders if encoder.fault), None)

    def lookup(self, key: bytes) -> Encoded | None:
        return next(filter(None, (encoder.lookup(key) for encoder in self._encoders)), None)

    def submit(self, unit: Unit, source: bytes, owner: str) -> Future[Encoded]:
        if hit := self.lookup(unit.key):
            future = Future[Encoded]()
            future.set_result(hit)
            return future
        rank = self._choose_rank(unit)
        self._last_rank = rank
        self._units.labels(rank).inc()
        return self._encoders[rank].submit(unit, source, owner)

    def _choose_rank(self, unit: Unit) -> int:
        """The least busy. Equals take turns."""
        if unit.tower == "speech":  # one Whisper is enough
            return 0
        num_ranks = len(self._encoders)
        in_turn = [(self._last_rank + step) % num_ranks for step in range(1, num_ranks + 1)]
        return min(in_turn, key=lambda rank: self._encoders[rank].queued_cost)


def _on(checkpoint: Checkpoint, device: torch.device) -> Checkpoint:
    placed = copy(checkpoint)
    placed.options = replace(checkpoint.options, device=str(device))
    return placed
