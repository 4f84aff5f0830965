"""The language service's Prometheus metrics. The encoder pool adds its own to the same registry."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llm_service.front.tally import Tally
from protocol.generation import Load

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics(Collector):
    def __init__(self, registry: CollectorRegistry, in_progress: Callable[[], tuple[int, int]]) -> None:
        """`in_progress` gives the number of requests that the front holds, and the bytes of their media."""
        self.load, self._in_progress = Load(), in_progress
        self.expert_tokens: list[int] = []
        self.requests = Counter("epd_requests", "Generations, by how they ended.", ["outcome"], registry=registry)
        self.tokens = Counter("epd_tokens", "Prompt, cached and generated tokens.", ["kind"], registry=registry)
        self._units = Counter("epd_request_units", "Requests' units, by origin.", ["origin"], registry=registry)
        self._stages = Histogram(
            "epd_stage_seconds", "A request's time in each stage.", ["stage"], buckets=_SECONDS, registry=registry
        )
        registry.register(self)

    def observe(self, tally: Tally) -> None:
        for stage, ms in tally.timings_ms.items():
            self._stages.labels(stage).observe(ms / 1000)
        for origin, count in tally.units.items():
            self._units.labels(origin).inc(count)

    def collect(self) -> Iterator[Metric]:
        load, (num_requests, media_bytes) = self.load, self._in_progress()
        yield GaugeMetricFamily("epd_requests_in_progress", "Admitted and not yet ended.", num_requests)
        yield GaugeMetricFamily("epd_requests_running", "Requests that hold KV pages.", load.num_running)
        yield GaugeMetricFamily("epd_requests_waiting", "Requests that wait for pages or units.", load.num_waiting)
        yield GaugeMetricFamily("epd_media_bytes_in_use", "Bodies and media of requests in progress.", media_bytes)
        yield GaugeMetricFamily("epd_embedding_bytes_in_use", "Embeddings that await prefill.", load.embedding_bytes)
        yield GaugeMetricFamily("epd_kv_pages", "Pages in all pools.", load.num_pages)
        yield GaugeMetricFamily("epd_kv_pages_in_use", "Pages that requests hold.", load.num_pages_in_use)
        yield CounterMetricFamily("epd_preemptions", "Requests that gave their pages back.", load.num_preemptions)
        yield CounterMetricFamily("epd_steps", "Forward passes.", load.num_steps)
        yield CounterMetricFamily("epd_speculative_tokens", "Guesses that were checked.", load.num_guessed)
        yield CounterMetricFamily("epd_speculative_accepted_tokens", "Those that were right.", load.num_accepted)
        experts = CounterMetricFamily("epd_expert_tokens", "Routed tokens, over all layers.", labels=["expert"])
        for index, count in enumerate(self.expert_tokens):
            experts.add_metric([str(index)], count)
        yield experts
