"""Prometheus metrics. No label holds text from a request, so their number is fixed."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from maskloop.server.translation import finish_reason
from maskloop.types import Result, Stats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAUGES = {
    "requests": "Requests in the runtime, waiting or running",
    "rows": "Requests in the batch",
    "waiting": "Requests that wait for admission",
    "compiles": "Constraints that are compiling or wait to",
    "context": "The most tokens in a prompt and its answer",
    "budget_bytes": "Memory for caches and passes",
    "cache_bytes": "Memory that requests' caches hold",
    "prefix_cache_bytes": "Memory that is kept for prompts which may come again",
    "grammar_cache_bytes": "Memory that compiled grammars hold",
}
_COUNTERS = {"steps": "Steps of the model", "evictions": "Caches that were dropped for want of memory"}


class Metrics:
    def __init__(self, stats: Callable[[], Stats], open_requests: Callable[[], int]) -> None:
        self._stats = stats
        self._open_requests = open_requests
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(namespace="maskloop", registry=self.registry)
        own: dict[str, Any] = {"namespace": "maskloop", "registry": self.registry}
        self._requests = Counter("http_requests", "HTTP requests that have ended", ["route", "status"], **own)
        self._seconds = Histogram("http_request_seconds", "Their durations", ["route"], buckets=_SECONDS, **own)
        self._first = Histogram("first_token_seconds", "Time to an answer's first token", buckets=_SECONDS, **own)
        self._answers = Counter("answers", "Answers that have ended", ["finish_reason"], **own)
        self._tokens = Counter("tokens", "Tokens of those answers and their prompts", ["kind"], **own)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        yield GaugeMetricFamily("maskloop_http_open_requests", "HTTP requests in progress", self._open_requests())
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            yield from (family(f"maskloop_{name}", text, getattr(stats, name)) for name, text in table.items())

    def request_ended(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def answered(self, result: Result[Any], seconds: float) -> None:
        self._answers.labels(finish_reason(result)).inc()
        self._first.observe(seconds - result._decode_seconds)
        for kind in ("prompt", "cached", "completion", "thinking"):
            self._tokens.labels(kind).inc(getattr(result.usage, f"{kind}_tokens"))
