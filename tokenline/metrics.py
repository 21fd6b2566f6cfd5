"""Prometheus metrics. Labels are fixed words, or the names of adapters that are in use.

Counts are plain numbers, rendered on each scrape: under BentoML, prometheus_client's own counters
write to shared files on every token, and belong to the process rather than to one engine.
"""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, get_args

from tokenline.contract import RunnerStatus
from tokenline.events import FinishReason
from tokenline.keys import KeysFile

if TYPE_CHECKING:
    from prometheus_client import Metric

    from adapters.registry import AdapterRegistry

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)


class Histogram:
    """Counts of durations, by Prometheus' buckets."""

    def __init__(self, bounds: Sequence[float] = _SECONDS) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.total += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


@dataclass(frozen=True)
class AdapterActivity:
    """The adapters that open requests use, by name."""

    running: Collection[str]
    waiting: Collection[str]
    max_per_batch: int


class Metrics:
    """One engine's counts."""

    def __init__(self) -> None:
        self.tokens = Counter(prompt=0, cached=0, completion=0)
        self.finish_reasons: Counter[str] = Counter(dict.fromkeys(get_args(FinishReason), 0))
        self.errors: Counter[str] = Counter()
        self.num_preempted = 0
        self.num_images = 0
        self.time_to_first_token = Histogram()
        self.time_between_tokens = Histogram()
        self.pooled_inputs = Counter(embed=0, rerank=0)
        self.pooling_seconds = Histogram()

    def render(
        self,
        status: RunnerStatus,
        adapters: "AdapterRegistry",
        activity: AdapterActivity,
        keys: KeysFile | None,
    ) -> str:
        # BentoML must be the first to import prometheus_client.
        from prometheus_client import CollectorRegistry, generate_latest
        from prometheus_client.registry import Collector

        families = [
            *self._families(status, adapters),
            *_health(adapters, keys),
            *_for_routers(status, activity),
        ]

        class Snapshot(Collector):
            def collect(self) -> list["Metric"]:
                return families

        registry = CollectorRegistry()
        registry.register(Snapshot())
        return generate_latest(registry).decode()

    def _families(self, status: RunnerStatus, adapters: "AdapterRegistry") -> Iterator["Metric"]:
        from prometheus_client import core

        cache = adapters.stats
        for name, meaning, value in (
            ("requests_running", "Sequences in the running batch.", status.running),
            ("requests_waiting", "Sequences that wait for their turn.", status.waiting),
            ("kv_cache_usage", "The share of KV pages that sequences hold.", status.kv_usage),
            ("adapter_cache_bytes", "Memory that loaded adapters take.", cache.size_bytes),
        ):
            yield core.GaugeMetricFamily(f"tokenline_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Prompt tokens read.", self.tokens["prompt"]),
            ("cached_tokens", "Prompt tokens found in the prefix cache.", self.tokens["cached"]),
            ("completion_tokens", "Tokens written.", self.tokens["completion"]),
            ("prompt_images", "Images read in prompts.", self.num_images),
            ("sequences_stopped", "Places given up to other callers.", self.num_preempted),
            ("adapter_loads", "Adapters loaded.", cache.loads),
            ("adapter_hits", "Requests whose adapter was loaded already.", cache.hits),
            ("adapter_evictions", "Adapters unloaded to make room.", cache.evictions),
        ):
            yield core.CounterMetricFamily(f"tokenline_{name}", meaning, value)
        labelled: tuple[tuple[str, str, str, Mapping[str, int]], ...] = (
            ("finishes", "Choices that ended.", "reason", self.finish_reasons),
            ("errors", "Requests that were refused or failed.", "code", self.errors),
            ("pooled_inputs", "Texts embedded, and documents scored.", "task", self.pooled_inputs),
        )
        for name, meaning, label, counts in labelled:
            family = core.CounterMetricFamily(f"tokenline_{name}", meaning, labels=[label])
            for word, count in counts.items():
                family.add_metric([word], count)
            yield family
        for name, meaning, histogram in (
            ("time_to_first_token", "From arrival to the first token.", self.time_to_first_token),
            ("time_between_tokens", "From one step to the next.", self.time_between_tokens),
            ("pooling_request", "A whole embeddings or rerank request.", self.pooling_seconds),
        ):
            yield core.HistogramMetricFamily(
                f"tokenline_{name}_seconds", meaning, histogram.buckets(), histogram.total
            )


def _health(adapters: "AdapterRegistry", keys: KeysFile | None) -> Iterator["Metric"]:
    from prometheus_client import core

    for name, meaning, value in (
        (
            "adapter_folders_refused",
            "Folders whose new files were refused.",
            adapters.num_refused_folders,
        ),
        ("adapter_store_up", "1 while the adapter store answers.", adapters.is_store_up),
        (
            "keys_file_refused",
            "1 while the keys file has a bad edit.",
            keys.is_refused if keys else None,
        ),
    ):
        if value is not None:
            yield core.GaugeMetricFamily(f"tokenline_{name}", meaning, int(value))


def _for_routers(status: RunnerStatus, activity: AdapterActivity) -> Iterator["Metric"]:
    """The Kubernetes inference gateway routes by these, under vLLM's names."""
    from prometheus_client import core

    for name, same_as, value in (
        ("num_requests_running", "requests_running", status.running),
        ("num_requests_waiting", "requests_waiting", status.waiting),
        ("kv_cache_usage_perc", "kv_cache_usage", status.kv_usage),
        ("gpu_cache_usage_perc", "kv_cache_usage", status.kv_usage),  # for its older releases
    ):
        yield core.GaugeMetricFamily(f"vllm:{name}", f"The same as tokenline_{same_as}.", value)
    labels = {
        "max_lora": str(activity.max_per_batch),
        "running_lora_adapters": ",".join(sorted(activity.running)),
        "waiting_lora_adapters": ",".join(sorted(activity.waiting)),
    }
    meaning = "The adapters in use. The value is the time, as routers take the newest series."
    family = core.GaugeMetricFamily("vllm:lora_requests_info", meaning, labels=list(labels))
    family.add_metric(list(labels.values()), time.time())
    yield family
