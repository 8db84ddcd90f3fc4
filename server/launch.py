"""From flags to a running server, and from a signal to its exit."""

import asyncio
import atexit
import contextlib
import gc
import json
import logging
import os
import shlex
import signal
import time
from collections.abc import Awaitable, Callable

import psutil
from fastapi import FastAPI

from trueodds.engine.errors import StartupError
from trueodds.server import playground
from trueodds.server.config import as_flags
from trueodds.server.flags import ServeFlags
from trueodds.server.guards.origins import is_loopback
from trueodds.server.guards.stack import GuardedApp
from trueodds.server.listener import Listener
from trueodds.server.metrics import Metrics
from trueodds.server.service import Service

logger = logging.getLogger(__name__)

# A processor that never returns must not keep the process alive.
_LAST_STEP_SECONDS = 2


def serve(flags: ServeFlags) -> int:
    """Returns the exit status: 0 after a signal, 1 after the engine's death. Raises StartupError."""
    # Nothing is open yet. As a container's first process, we would ignore a signal that had no handler.
    on_stop_signal(lambda: os._exit(0))
    listener = Listener(flags)
    warn_if_exposed(flags)
    metrics = Metrics(flags.model_name)
    app = load_app(flags, metrics)
    guarded = GuardedApp(app, flags, metrics.replied)
    server = listener.server(guarded)

    async def run() -> int:
        loop = asyncio.get_running_loop()
        signals: asyncio.Queue[None] = asyncio.Queue()
        on_stop_signal(lambda: loop.is_closed() or loop.call_soon_threadsafe(signals.put_nowait, None))
        engine_thread = contextlib.AsyncExitStack()
        await engine_thread.enter_async_context(app.router.lifespan_context(app))
        service: Service = app.state.service
        death = asyncio.create_task(service.front.wait_stopped())
        serving = asyncio.create_task(server.serve([listener.listen()]))
        announce(flags, listener.port, chat=service.prompts.template is not None)

        await _first_of(signals.get(), asyncio.shield(death), asyncio.shield(serving))
        if not (death.done() or serving.done()):
            logger.info("Draining %d open requests, for up to %g s.", guarded.gate.open_requests, flags.drain_timeout)
            deadline = asyncio.sleep(flags.drain_timeout)
            await _first_of(guarded.gate.drain(), deadline, signals.get(), asyncio.shield(death))
        if died := death.done():
            logger.error("Exiting, because the engine has died.")

        # Closing the engine gives each request that is still open an error to send.
        await _first_of(engine_thread.aclose(), asyncio.sleep(_LAST_STEP_SECONDS))
        server.should_exit = True
        await serving
        return int(died)

    with asyncio.Runner(loop_factory=server.config.get_loop_factory()) as runner:
        return runner.run(run())


def load_app(flags: ServeFlags, metrics: Metrics) -> FastAPI:
    """Loads the model and logs the plan. The result is not yet guarded."""
    config = flags.server_config()
    logger.info("Starting %s", flags.model)
    # These bring in torch. A mistake in the flags should not have to wait for that.
    gc.disable()  # Imports make a million objects and no garbage.
    from trueodds.engine import Engine
    from trueodds.sampling.processors.registry import ProcessorRegistry, RegistrationError
    from trueodds.server.app import create_app

    gc.freeze()
    atexit.register(gc.unfreeze)  # Or Triton's bindings report what is still frozen as leaks.
    gc.enable()

    try:
        registry = ProcessorRegistry(flags.logits_processor, flags.default_logits_processor)
        engine = Engine(flags.engine_config(), progress=logger.info)
        registry.check_defaults(engine.checkpoint.tokenizer)
    except (RegistrationError, StartupError) as error:
        raise StartupError(as_flags(str(error))) from None
    app = create_app(engine, config, registry, metrics)
    app.include_router(metrics.router(app.state.service.front.stats))
    if not flags.no_playground:
        app.include_router(playground.router)
    if flags.api_key:
        _document_key(app)

    plan = [(title, as_flags(line)) for title, line in engine.plan.summary]
    if app.state.service.prompts.reads_the_clock:
        plan.append(
            ("Warning", "the chat template reads the date, so a chat's bits change with it: set --template-date")
        )
    width = max(len(label) for label, _ in plan)
    table = "".join(f"\n  {label:<{width}}  {text}" for label, text in plan)
    logger.info("Plan%s", table, extra={"fields": {"plan": dict(plan)}})
    # All that was loaded stays. Left to the collector, each full pass over it would stall every stream.
    gc.freeze()
    return app


def on_stop_signal(react: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: react())


def warn_if_exposed(flags: ServeFlags) -> None:
    if not (is_loopback(flags.host) or flags.api_key or flags.ssl_ca_certs):
        logger.warning("Listening on %s without --api-key: anyone who can reach the port can use it.", flags.host)


def announce(flags: ServeFlags, port: int, *, chat: bool) -> None:
    """Logs the address, and a request to try."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(flags.host, flags.host)
    url = f"{'https' if flags.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    question = {"messages": [{"role": "user", "content": "Name a colour."}]} if chat else {"prompt": "The sky is"}
    body = shlex.quote(json.dumps(question | {"max_tokens": 16, "logprobs": True}))
    key = ' -H "Authorization: Bearer $KEY"' if flags.api_key else ""
    curl = f"curl {url}/v1/{'chat/' if chat else ''}completions{key} -d {body}"
    seconds = time.time() - psutil.Process().create_time()
    logger.info("Ready in %.1f s at %s\n  %s", seconds, url, curl, extra={"fields": {"url": url}})


def _document_key(app: FastAPI) -> None:
    """Gives /docs its Authorize button."""
    schema = app.openapi()
    schema.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}]


async def _first_of(*awaitables: Awaitable[object]) -> None:
    futures = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
    for future in futures:
        future.cancel()
