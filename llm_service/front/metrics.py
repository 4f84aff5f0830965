"""The language service's Prometheus metrics. The encoder pool adds its own to the same registry."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from llm_service.front.tally import Tally
from protocol.generation import Load

_SECONDS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
# Ten a decade, from 1 ms to 800 s: a quantile is never off by more than 28%.
_DECADE = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
_FINE_SECONDS = (*(round(step * 10.0**power, 5) for power in range(-3, 3) for step in _DECADE), math.inf)


class Latency:
    """A histogram that is cheap enough for every token. The library's takes two locks, and walks its buckets."""

    def __init__(self, name: str, description: str) -> None:
        self._name = name
        self._description = description
        self._counts = [0] * len(_FINE_SECONDS)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_FINE_SECONDS, seconds)] += 1
        self._sum += seconds

    def family(self) -> Metric:
        buckets = list(zip(map(floatToGoString, _FINE_SECONDS), accumulate(self._counts), strict=True))
        return HistogramMetricFamily(self._name, self._description, buckets=buckets, sum_value=self._sum)


class Metrics(Collector):
    def __init__(self, registry: CollectorRegistry, in_progress: Callable[[], tuple[int, int]]) -> None:
        """`in_progress` gives the number of requests that the front holds, and the bytes of their media."""
        self.load = Load()
        self._in_progress = in_progress
        self.first_token = Latency("epd_time_to_first_token_seconds", "From a request's body to its first token.")
        self.token_gap = Latency("epd_inter_token_latency_seconds", "Between two steps' tokens of one answer.")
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
        num_requests, media_bytes = self._in_progress()
        yield self.first_token.family()
        yield self.token_gap.family()
        yield GaugeMetricFamily("epd_requests_in_progress", "Admitted and not yet ended.", num_requests)
        yield GaugeMetricFamily("epd_media_bytes_in_use", "Bodies and media of requests in progress.", media_bytes)
        yield from _engine_metrics(self.load, self.expert_tokens)


def _engine_metrics(load: Load, expert_tokens: list[int]) -> Iterator[Metric]:
    yield from _gateway_gauges(load)
    yield GaugeMetricFamily("epd_requests_running", "Requests that hold KV pages.", load.num_running)
    yield GaugeMetricFamily("epd_requests_waiting", "Requests that wait for pages or units.", load.num_waiting)
    yield GaugeMetricFamily("epd_embedding_bytes_in_use", "Embeddings that await prefill.", load.embedding_bytes)
    yield GaugeMetricFamily("epd_kv_pages", "Pages in all pools.", load.num_pages)
    yield GaugeMetricFamily("epd_kv_pages_in_use", "Pages that requests hold.", load.num_pages_in_use)
    yield CounterMetricFamily("epd_preemptions", "Requests that gave their pages back.", load.num_preemptions)
    yield CounterMetricFamily("epd_steps", "Forward passes.", load.num_steps)
    yield CounterMetricFamily("epd_speculative_tokens", "Draft tokens that were verified.", load.num_guessed)
    yield CounterMetricFamily("epd_speculative_accepted_tokens", "Those that were accepted.", load.num_accepted)
    seconds = CounterMetricFamily("epd_step_seconds", "In steps with any prefill, and in the others.", labels=["kind"])
    seconds.add_metric(["prefill"], load.prefill_seconds)
    seconds.add_metric(["decode"], load.decode_seconds)
    yield seconds
    experts = CounterMetricFamily("epd_expert_tokens", "Routed tokens, over all layers.", labels=["expert"])
    for index, count in enumerate(expert_tokens):
        experts.add_metric([str(index)], count)
    yield experts


def _gateway_gauges(load: Load) -> Iterator[Metric]:
    """Under the names that the Kubernetes inference gateway's endpoint picker reads by default."""
    usage = load.num_pages_in_use / max(load.num_pages, 1)
    yield GaugeMetricFamily("vllm:num_requests_running", "The same as epd_requests_running.", load.num_running)
    yield GaugeMetricFamily("vllm:num_requests_waiting", "The same as epd_requests_waiting.", load.num_waiting)
    yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "The share of KV pages in use, from 0 to 1.", usage)


ENGINE_FAMILIES = frozenset(metric.name for metric in _engine_metrics(Load(), []))
