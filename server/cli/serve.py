"""`trueodds serve`: from flags to a running server, and from a signal to its exit."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable

from trueodds.server.cli.console import LAST_STEP_SECONDS, announce, on_stop_signal, warn_if_exposed
from trueodds.server.flags import ServeFlags
from trueodds.server.http.guards.stack import GuardedApp
from trueodds.server.http.listener import Listener
from trueodds.server.http.loading import load_app
from trueodds.server.http.metrics import Metrics

logger = logging.getLogger(__name__)

# For so long after the engine's death, /health and new requests get a 503.
_NOTICE_SECONDS = 2


def serve(flags: ServeFlags) -> int:
    """Returns the exit status: 0 after a signal, 1 after the engine's death. Raises StartupError."""
    # Nothing is open yet. As a container's first process, we would ignore a signal that had no handler.
    on_stop_signal(lambda _: os._exit(0))
    listener = Listener(flags)
    warn_if_exposed(flags)
    metrics = Metrics(flags.model_name)
    app = load_app(flags, metrics)
    guarded = GuardedApp(app, flags, metrics.replied, app.state.pipeline.budget)
    server = listener.server(guarded)

    async def run() -> int:
        loop = asyncio.get_running_loop()
        signals: asyncio.Queue[None] = asyncio.Queue()
        on_stop_signal(lambda _: loop.is_closed() or loop.call_soon_threadsafe(signals.put_nowait, None))
        engine_thread = contextlib.AsyncExitStack()
        pipeline = app.state.pipeline
        await engine_thread.enter_async_context(pipeline.running())
        death = asyncio.create_task(pipeline.engine.wait_stopped())
        serving = asyncio.create_task(server.serve([listener.listen()]))
        announce(flags, listener.port, *app.state.trial_request)

        await _first_of(signals.get(), asyncio.shield(death), asyncio.shield(serving))
        if not (death.done() or serving.done()):
            logger.info("Draining %d open requests, for up to %g s.", guarded.gate.open_requests, flags.drain_timeout)
            pipeline.engine.resume()  # No trainer could, now that new requests are refused.
            deadline = asyncio.sleep(flags.drain_timeout)
            await _first_of(guarded.gate.drain(), deadline, signals.get(), asyncio.shield(death))
        if died := death.done():
            logger.error("Exiting, because the engine has died.")
            await asyncio.sleep(_NOTICE_SECONDS)

        # Closing the engine gives each request that is still open an error to send.
        await _first_of(engine_thread.aclose(), asyncio.sleep(LAST_STEP_SECONDS))
        server.should_exit = True
        await serving
        return int(died)

    with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        return runner.run(run())


async def _first_of(*awaitables: Awaitable[object]) -> None:
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    for future in futures:
        future.cancel()
