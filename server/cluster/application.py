"""The Ray Serve application. A Serve config file names `trueodds.server.cluster.application:build`."""

import logging
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig

from trueodds.engine import StartupError
from trueodds.server.arguments.command import parse_mapping
from trueodds.server.cluster.ingress import Ingress
from trueodds.server.cluster.replica import Replica
from trueodds.server.flags import ClusterFlags

logger = logging.getLogger(__name__)

_HEALTH_CHECK_SECONDS = 2
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# In a config file these are not the application's to decide.
_SERVE_OWN_SETTINGS = {"port", "ssl_certfile", "ssl_keyfile", "ray_address"}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the flags of `trueodds cluster`, with underscores: `{"model": ..., "max_model_len": 4096}`."""
    if misplaced := sorted(key for key in args if key.strip("-").replace("-", "_") in _SERVE_OWN_SETTINGS):
        raise StartupError(f"{', '.join(misplaced)}: set the address and TLS under http_options, not under args.")
    flags, notes = parse_mapping(ClusterFlags, args)
    for note in notes:
        logger.warning("%s", note)  # Ray shows no less.
    return bind(flags)


def bind(flags: ClusterFlags) -> serve.Application:
    has_gpus = ray.is_initialized() and "GPU" in ray.cluster_resources()
    on_gpu = flags.device == "cuda" or (flags.device == "auto" and has_gpus)
    ongoing = flags.max_ongoing_requests or (256 if on_gpu else 32)
    most = flags.max_replicas or flags.replicas
    common = {"graceful_shutdown_timeout_s": flags.drain_timeout, "logging_config": {"enable_access_log": False}}

    options: dict[str, Any] = {"ray_actor_options": {"num_cpus": flags.threads or 1, "num_gpus": int(on_gpu)}}
    if flags.threads is None and not on_gpu:
        options["max_replicas_per_node"] = 1  # Each will use all of its node's cores.
    if most > flags.replicas:
        bounds = {"min_replicas": flags.replicas, "max_replicas": most}
        options["autoscaling_config"] = bounds | {"target_ongoing_requests": ongoing / 2}
    else:
        options["num_replicas"] = most
    replicas = serve.deployment(
        Replica,
        max_ongoing_requests=ongoing,
        max_queued_requests=flags.max_waiting_sequences,
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER, request_router_kwargs={"num_fallback_replicas": most - 1}
        ),
        max_constructor_retry_count=2,  # Ray would try a wrong model name for minutes.
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        **options,
        **common,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        # Room for all that run or wait, and as many again to be refused or to ask for /health.
        max_ongoing_requests=2 * (most * ongoing + flags.max_waiting_sequences),
        ray_actor_options={
            "num_cpus": 0,
            # The cluster cannot outlive its head node anyway; on any other, the ingress would be a second such place.
            "resources": {"node:__internal_head__": 0.001},
            # A busy replica can miss Ray's 0.1 s, and the request would then go to one that lacks its prefix.
            "runtime_env": {"env_vars": {"RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "2"}},
        },
        **common,
    )
    return ingress.bind(flags, replicas.bind(flags))
