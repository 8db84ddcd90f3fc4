"""What the commands tell the operator, and their signals."""

import json
import logging
import shlex
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from trueodds.server.config import as_flags
from trueodds.server.encoding import Json
from trueodds.server.flags import ServeFlags
from trueodds.server.http.guards.origins import is_loopback

if TYPE_CHECKING:
    from trueodds.engine import Engine

logger = logging.getLogger(__name__)

LAST_STEP_SECONDS = 2  # After a signal, a processor that never returns must not keep the process alive.


def on_stop_signal(react: Callable[[int], object]) -> None:
    """`react` is given the signal's number."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: react(number))


def log_formats(title: str, engine: "Engine") -> None:
    """The part of the plan that bears on a score."""
    plan = dict(engine.plan.summary)
    lines = (f"\n  {as_flags(plan[it])}" for it in ("File", "Weights", "Activations", "Arithmetic") if it in plan)
    logger.info("%s is %s%s", title, engine.config.model, "".join(lines))


def warn_if_exposed(flags: ServeFlags) -> None:
    if not (is_loopback(flags.host) or flags.api_key or flags.ssl_ca_certs):
        logger.warning("Listening on %s without --api-key: anyone who can reach the port can use it.", flags.host)
    if flags.weights_dir and not (is_loopback(flags.host) or flags.admin_key):
        logger.warning(
            "LISTENING ON %s WITH --weights-dir AND NO --admin-key: any client can pause this server, "
            "and change the weights that everyone is served.",
            flags.host,
        )


def announce(flags: ServeFlags, port: int, path: str, body: Json) -> None:
    """Logs the address, and a request to try."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(flags.host, flags.host)
    url = f"{'https' if flags.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    key = ' -H "Authorization: Bearer $KEY"' if flags.api_key else ""
    curl = f"curl {url}{path}{key} -d {shlex.quote(json.dumps(body))}"
    seconds = time.time() - psutil.Process().create_time()
    logger.info("Ready in %.1f s at %s\n  %s", seconds, url, curl, extra={"fields": {"url": url}})
