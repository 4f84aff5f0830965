"""Several processes' Prometheus metrics as one exposition."""

from collections.abc import Iterable

import msgspec
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from llm_service.front.metrics import ENGINE_FAMILIES

# Each process reports the same thing under these names, so they are not added up.
_SHARED_FAMILIES = {*ENGINE_FAMILIES, "epd_prefill_workers", "process_start_time_seconds", "process_max_fds"}


class Sample(msgspec.Struct, array_like=True):
    name: str
    labels: dict[str, str]
    value: float


class Family(msgspec.Struct, array_like=True):
    name: str
    documentation: str
    type: str
    samples: list[Sample]


def collect(registry: CollectorRegistry) -> list[Family]:
    families = []
    for metric in registry.collect():
        samples = [Sample(sample.name, sample.labels, sample.value) for sample in metric.samples]
        families.append(Family(metric.name, metric.documentation, metric.type, samples))
    return families


def merge(families: Iterable[Family]) -> list[Family]:
    merged: dict[str, Family] = {}
    samples: dict[tuple[str, frozenset[tuple[str, str]]], Sample] = {}
    for family in families:
        if family.name not in merged:
            merged[family.name] = msgspec.structs.replace(family, samples=[])
        for sample in family.samples:
            key = sample.name, frozenset(sample.labels.items())
            if key not in samples:
                samples[key] = msgspec.structs.replace(sample)
                merged[family.name].samples.append(samples[key])
            elif sample.name.endswith("_created"):
                samples[key].value = min(samples[key].value, sample.value)
            elif family.name in _SHARED_FAMILIES:
                samples[key].value = max(samples[key].value, sample.value)
            else:
                samples[key].value += sample.value
    return list(merged.values())


def render(families: list[Family]) -> bytes:
    return generate_latest(_Collected(families))


class _Collected(Collector):
    def __init__(self, families: list[Family]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        for family in self._families:
            metric = Metric(family.name, family.documentation, family.type)
            for sample in family.samples:
                metric.add_sample(sample.name, sample.labels, sample.value)
            yield metric
