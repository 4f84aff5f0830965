"""An encoder's Prometheus metrics."""

from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

if TYPE_CHECKING:
    from encoder_service.encoder import Encoder


class Metrics:
    def __init__(self, encoder: "Encoder") -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.units = Counter("epd_encoder_units", "Units ended, by outcome.", ["outcome"], registry=registry)
        self.unit_seconds = Histogram(
            "epd_encoder_unit_seconds",
            "From a unit's submission to its result.",
            ["tower"],
            buckets=[0.005 * 2**power for power in range(15)],
            registry=registry,
        )
        self.queued_units = Gauge("epd_encoder_queued_units", "Units accepted and unanswered.", registry=registry)
        self.queued_seconds = Gauge("epd_encoder_queued_seconds", "Their work at the measured pace.", registry=registry)
        self.source_bytes = Gauge("epd_encoder_source_bytes", "Media bytes held for them.", registry=registry)
        self.callers = Gauge("epd_encoder_callers", "Connected language services.", registry=registry)
        decoded = Gauge("epd_encoder_decoded_bytes", "Decoded media that waits for a tower.", registry=registry)
        decoded.set_function(lambda: encoder.decoded_bytes)
        cached = Gauge("epd_encoder_cache_bytes", "Results in the embedding cache.", registry=registry)
        cached.set_function(lambda: encoder.cache.num_bytes)
