"""`trueodds cluster`: finds or starts Ray, runs the application on it, and takes it down at a signal.

Ray reads its environment when it is imported, so that happens inside these functions.
"""

import contextlib
import logging
import os
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from trueodds.engine import StartupError
from trueodds.engine.host import free_memory, usable_cores
from trueodds.server.cli.console import announce, on_stop_signal, warn_if_exposed
from trueodds.server.flags import ClusterFlags
from trueodds.server.http.listener import Listener

logger = logging.getLogger(__name__)

APPLICATION = "trueodds"


def serve(flags: ClusterFlags) -> NoReturn:
    """Exits with status 0 after a signal. Raises StartupError."""
    on_stop_signal(lambda _: sys.exit())
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # It would fold the request log's similar lines into one.
    # Replicas on other machines cannot read a template file that lies here.
    flags = replace(flags, chat_template=flags.server_config().chat_template)
    warn_if_exposed(flags)
    with _private_ray(flags) if flags.ray_address is None else _running_ray(flags) as placed:
        on_stop_signal(lambda _: sys.exit())  # Ray has set a handler of its own, which exits with a failure.
        with _application(placed):
            while True:
                time.sleep(3600)


@contextlib.contextmanager
def _running_ray(flags: ClusterFlags) -> Iterator[ClusterFlags]:
    import ray

    if flags.port == 0:
        raise StartupError("With --ray-address, --port must name a port of the head node.")
    try:
        ray.init(flags.ray_address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise StartupError(f"Cannot reach Ray at {flags.ray_address}: {' '.join(str(error).split())}") from error
    try:
        yield flags
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private_ray(flags: ClusterFlags) -> Iterator[ClusterFlags]:
    """One node that listens on loopback only, under a token of its own, and contacts nothing outside."""
    listener = Listener(flags)
    most = flags.max_replicas or flags.replicas
    threads = flags.threads or max(1, usable_cores() // most)
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this makes the node's address loopback.
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex())
    import ray

    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="trueodds-ray-") as scratch:
        # Even with its statistics off, Ray asks the clouds' metadata services unless its home holds this file.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = scratch
        try:
            ray.init(
                "local",
                num_cpus=threads * most,
                include_dashboard=False,
                logging_level=logging.WARNING,
                runtime_env={"env_vars": {"HOME": home}},  # Replicas find models and compiled kernels there.
            )
            os.environ["HOME"] = home
            listener.release()
            memory = flags.cpu_memory or max(1, free_memory() // most)
            yield replace(flags, port=listener.port, threads=threads, cpu_memory=memory)
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _application(flags: ClusterFlags) -> Iterator[None]:
    from ray import serve as ray_serve

    from trueodds.server.cluster.application import bind

    tls = {name: str(path.resolve()) for name in ("ssl_certfile", "ssl_keyfile") if (path := getattr(flags, name))}
    ray_serve.start(
        proxy_location="HeadOnly",
        http_options={"host": flags.host, "port": flags.port, **tls},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    try:
        logger.info("Starting %d replicas of %s", flags.replicas, flags.model)
        try:
            ray_serve.run(bind(flags), name=APPLICATION)
        except RuntimeError as error:
            failed = ray_serve.status().applications.get(APPLICATION)
            messages = [deployment.message for deployment in failed.deployments.values()] if failed else []
            if causes := re.findall(r"StartupError: (.*)", "\n".join(messages)):
                raise StartupError(causes[-1]) from error  # A traceback ends with the error that names the flags.
            raise
        trial = ray_serve.get_deployment_handle("Replica", APPLICATION).trial_request.remote().result()
        announce(flags, flags.port, *trial)
        yield
    finally:
        logger.info("Draining open requests, for up to %g s.", flags.drain_timeout)
        ray_serve.delete(APPLICATION)
        if not ray_serve.status().applications:
            ray_serve.shutdown()
