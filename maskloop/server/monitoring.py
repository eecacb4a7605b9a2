"""What the operator sees: Prometheus metrics, and a log of one JSON object a line on standard error."""

import logging
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import structlog
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from structlog.contextvars import bound_contextvars
from structlog.typing import Processor

from maskloop.log import logger
from maskloop.runtime.host import Host
from maskloop.server.replies import finish_reason
from maskloop.types import Result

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
_NOT_SUMMED = ("compiles", "grammar_cache_bytes", "context")
"""The models share the first two, and the context is that of the first model."""

CLIENT_LEFT = 499
"""The status that nginx logs for a client that left before its reply."""
OUTCOME = "maskloop.outcome"
"""A key in the ASGI scope, for the status that a stream would have had if it had failed before its 200."""

_POLLED = ("/", "/health", "/metrics")

_UPGRADES = ("Unsupported upgrade request", "No supported WebSocket library")


class Metrics:
    """No label holds text from a request, so the number of series is fixed. A name that starts with `model_` has a
    series for each model, and the others are for the whole daemon."""

    def __init__(self, hosts: Mapping[str, Host], open_requests: Callable[[], int]) -> None:
        self._hosts = hosts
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
        self._model_answers = Counter("model_answers", "Answers that have ended", ["model", "finish_reason"], **own)
        self._model_tokens = Counter("model_tokens", "Their tokens and their prompts'", ["model", "kind"], **own)

    def collect(self) -> Iterator[Metric]:
        stats = {model: host.stats() for model, host in self._hosts.items()}
        yield GaugeMetricFamily("maskloop_http_open_requests", "HTTP requests in progress", self._open_requests())
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, text in table.items():
                values = [getattr(each, name) for each in stats.values()]
                yield family(f"maskloop_{name}", text, values[0] if name in _NOT_SUMMED else sum(values))
                if name not in _NOT_SUMMED[:2]:
                    yield self._by_model(family, name, text, values)
        hosts = self._hosts.values()
        yield self._by_model(GaugeMetricFamily, "loaded", "1 while it is loaded", [host.is_loaded for host in hosts])
        weights = [host.state.weights * host.is_loaded for host in hosts]
        yield self._by_model(GaugeMetricFamily, "weight_bytes", "Memory that its weights hold", weights)
        yield self._by_model(CounterMetricFamily, "loads", "Times it has loaded", [h.counts["loads"] for h in hosts])

    def _by_model(
        self, family: type[GaugeMetricFamily | CounterMetricFamily], name: str, text: str, values: list[int]
    ) -> Metric:
        metric = family(f"maskloop_model_{name}", text, labels=["model"])
        for model, value in zip(self._hosts, values, strict=True):
            metric.add_metric([model], value)
        return metric

    def request_ended(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def answered(self, model: str, result: Result[Any], seconds: float) -> None:
        self._answers.labels(finish_reason(result)).inc()
        self._model_answers.labels(model, finish_reason(result)).inc()
        self._first.observe(seconds - result._decode_seconds)
        for kind in ("prompt", "cached", "completion", "thinking"):
            self._tokens.labels(kind).inc(count := getattr(result.usage, f"{kind}_tokens"))
            self._model_tokens.labels(model, kind).inc(count)


class AccessLog:
    """Gives each request an id, and at its end a line in the log and a count in the metrics."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._log = logger()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        id_, status, started = secrets.token_hex(8), CLIENT_LEFT, time.monotonic()

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, id_.encode()) for name in (b"x-request-id", b"request-id")]  # OpenAI's, and Anthropic's.
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        with bound_contextvars(request_id=id_):
            try:
                await self._app(scope, receive, sending)
            finally:
                route, seconds = getattr(scope.get("route"), "path", "other"), time.monotonic() - started
                status = scope.get(OUTCOME, status)
                self._metrics.request_ended(route, status, seconds)
                log = self._log.debug if route in _POLLED else self._log.info
                log("http", method=scope["method"], route=route, status=status, total_ms=round(seconds * 1e3, 1))


def configure_logs(level: str) -> None:
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    # A standard handler drops a line that can't be written, so that a full disk fails no request.
    own = logging.getLogger("maskloop.daemon")
    own.handlers, own.propagate = [logging.StreamHandler(sys.stderr)], False
    own.setLevel(logging.DEBUG)
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*shared, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: own,
        cache_logger_on_first_use=True,
    )
    foreign, first = logging.StreamHandler(sys.stderr), [*shared, structlog.stdlib.add_logger_name]
    foreign.setFormatter(structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=first))
    logging.basicConfig(handlers=[foreign], level=max(logging.WARNING, logging.getLevelName(level.upper())), force=True)
    # Java's client offers HTTP/2 with every request, and declining it is no cause for a warning.
    logging.getLogger("uvicorn.error").addFilter(lambda record: not str(record.msg).startswith(_UPGRADES))
    logging.captureWarnings(capture=True)
