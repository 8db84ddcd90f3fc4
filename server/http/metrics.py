"""/metrics and /version. What vLLM also measures has vLLM's name, so that its dashboards and gateways work."""

import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version

from fastapi import APIRouter, Response
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from trueodds.engine.events import EngineStats

# 1, 2.5, 5 and 7.5 in each decade, from 1 ms to 750 s.
_BUCKETS = [round(step * 10.0**decade, 4) for decade in range(-3, 3) for step in (1, 2.5, 5, 7.5)]

_GAUGES: dict[str, tuple[str, Callable[[EngineStats], float]]] = {
    "vllm:num_requests_running": ("Sequences that hold a row.", lambda stats: stats.running),
    "vllm:num_requests_waiting": ("Sequences in the queue.", lambda stats: stats.waiting),
    "vllm:kv_cache_usage_perc": (
        "The share of KV blocks that are held, from 0 to 1.",
        lambda stats: stats.blocks_held / max(stats.blocks_total, 1),
    ),
    "trueodds:kv_blocks_held": ("KV blocks that running sequences hold.", lambda stats: stats.blocks_held),
    "trueodds:kv_blocks": ("KV blocks in the pool.", lambda stats: stats.blocks_total),
}
_COUNTERS: dict[str, tuple[str, Callable[[EngineStats], float]]] = {
    "vllm:prompt_tokens": ("Prompt tokens, cached ones included.", lambda stats: stats.prompt_tokens),
    "vllm:generation_tokens": ("Generated tokens.", lambda stats: stats.generation_tokens),
    "vllm:prefix_cache_queries": ("Prompt tokens looked up in the prefix cache.", lambda stats: stats.prompt_tokens),
    "vllm:prefix_cache_hits": ("Prompt tokens found in the prefix cache.", lambda stats: stats.cached_prompt_tokens),
    "vllm:num_preemptions": ("Sequences that gave up their KV blocks.", lambda stats: stats.preemptions),
    "vllm:spec_decode_num_draft_tokens": ("Drafted tokens.", lambda stats: stats.drafted_tokens),
    "vllm:spec_decode_num_accepted_tokens": ("Drafted tokens that were drawn.", lambda stats: stats.accepted_tokens),
    "trueodds:steps": ("Engine steps.", lambda stats: stats.steps),
    "trueodds:computed_tokens": ("Tokens that went through the model.", lambda stats: stats.computed_tokens),
}


class Metrics:
    """The engine's observer. Counts that the engine keeps itself are read at each scrape."""

    def __init__(self, model_name: str) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._model_name = model_name
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._first_token = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self._next_token = self._histogram("vllm:inter_token_latency_seconds", "Between one token and the next.")
        self._whole = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self._finished = Counter(
            "vllm:request_success", "Sequences that ended.", ["model_name", "finished_reason"], registry=self._registry
        )
        self._replies = Counter(
            "trueodds:http_requests", "HTTP requests that ended.", ["model_name", "status"], registry=self._registry
        )
        for reason in ("stop", "length", "error", "abort"):  # A series that starts at 1 would lose its first count.
            self._finished.labels(model_name, reason)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def next_token(self, seconds: float) -> None:
        self._next_token.observe(seconds)

    def finished(self, reason: str, seconds: float) -> None:
        self._finished.labels(self._model_name, reason).inc()
        self._whole.observe(seconds)

    def replied(self, status: int) -> None:
        self._replies.labels(self._model_name, status).inc()

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())

    def router(self, read_stats: Callable[[], EngineStats]) -> APIRouter:
        self._registry.register(_EngineCollector(self._model_name, read_stats))
        router = APIRouter(tags=["Operation"])
        versions = {"version": version("trueodds"), "python": platform.python_version()}
        # These decide the bits of a reply, beside the model and the processor.
        versions |= {package: version(package) for package in ("torch", "numba", "transformers")}

        @router.get("/metrics", summary="Prometheus metrics", response_class=Response)
        async def metrics() -> Response:
            return exposition(self)

        @router.get("/version", summary="The versions of trueodds and of what it computes with")
        async def show_version() -> dict[str, str]:
            return versions

        return router

    def _histogram(self, name: str, description: str) -> Histogram:
        histogram = Histogram(name, description, ["model_name"], buckets=_BUCKETS, registry=self._registry)
        return histogram.labels(self._model_name)


def exposition(collector: Collector) -> Response:
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _EngineCollector(Collector):
    def __init__(self, model_name: str, read_stats: Callable[[], EngineStats]) -> None:
        self._model_name = model_name
        self._read_stats = read_stats

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (description, read) in table.items():
                family = kind(name, description, labels=["model_name"])
                family.add_metric([self._model_name], read(stats))
                yield family
