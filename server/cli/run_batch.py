"""`trueodds run-batch`: from flags to a finished output file, and from a signal to its exit."""

import asyncio
import logging
import os
import signal
import sqlite3
from contextlib import AsyncExitStack, closing, suppress
from typing import TYPE_CHECKING

import uvloop

from trueodds.engine import EngineStopped, StartupError
from trueodds.server.batch.index import Index
from trueodds.server.batch.results import NotWritten, Results
from trueodds.server.cli.console import LAST_STEP_SECONDS, on_stop_signal
from trueodds.server.cli.progress import show_progress
from trueodds.server.flags import BatchFlags
from trueodds.server.lines import rereadable
from trueodds.server.loading import load_pipeline, settle

if TYPE_CHECKING:
    from trueodds.server.batch.answers import Answerer
    from trueodds.server.pipeline.pipeline import Pipeline

logger = logging.getLogger(__name__)

SOME_FAILED = 3
_GO_ON = "The results so far are kept: run the same command to go on."


def run_batch(flags: BatchFlags) -> int:
    """Returns the exit status. Raises StartupError."""
    try:
        return _run_batch(flags)
    except NotWritten as failure:
        raise StartupError(f"{failure} {_GO_ON}") from failure
    except EngineStopped as death:
        raise StartupError(f"The engine has died. {_GO_ON}") from death
    except sqlite3.Error as error:
        raise StartupError(f"Cannot keep an index of the lines in TMPDIR: {error}. {_GO_ON}") from error


def _run_batch(flags: BatchFlags) -> int:
    # No moment is unsafe for a kill. As a container's first process, we would ignore a signal that had no handler.
    on_stop_signal(lambda number: os._exit(128 + number))
    with suppress(OSError):  # There may be no output yet.
        if flags.output_file.samefile(flags.input_file):
            raise StartupError(f"The input and the output are one file, {flags.output_file}. Name another output.")
    logger.info("Reading %s", flags.input_file)
    with rereadable(flags.input_file) as source, closing(Index(source, flags.limits())) as index:
        if not index.lines:
            raise StartupError(f"{flags.input_file} is empty.")
        if not index.has_requests:
            wanted = "It must be uncompressed, with a JSON object on each line."
            raise StartupError(f"{flags.input_file} holds no request. {wanted} {index.first_fault}")
        with closing(Results(flags.output_file, index)) as results:
            pipeline = load_pipeline(flags)
            from trueodds.server.batch.answers import Answerer

            settle(pipeline)
            answerer = Answerer(pipeline, index, results, flags.seed)
            try:
                stopped_by = uvloop.run(_until_a_signal(pipeline, answerer, bar=flags.log_format == "text"))
            finally:
                answerer.tally.log()
            if stopped_by:
                logger.warning("Stopped by %s. %s", signal.Signals(stopped_by).name, _GO_ON)
                return 128 + stopped_by
            results.finish()
    return SOME_FAILED if answerer.tally.failed else 0


async def _until_a_signal(pipeline: "Pipeline", answerer: "Answerer", *, bar: bool) -> int | None:
    """Returns the signal's number, if one came first."""
    loop, tally, signals = asyncio.get_running_loop(), answerer.tally, list[int]()
    await (engine := AsyncExitStack()).enter_async_context(pipeline.running())

    def stop(number: int) -> None:
        if signals or loop.is_closed():
            os._exit(128 + number)
        signals.append(number)
        loop.call_soon_threadsafe(work.cancel)

    def note() -> str:
        stats = pipeline.engine.stats()  # It moves while no line ends.
        return f"{tally.failed} failed, {stats.computed_tokens:,} tokens computed"

    try:
        with show_progress("Lines", tally.lines, tally.kept, note, bar=bar) as advance:
            work = asyncio.create_task(answerer.answer_all(advance))
            on_stop_signal(stop)
            with suppress(asyncio.CancelledError):
                await work
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(engine.aclose(), LAST_STEP_SECONDS)
    return signals[0] if signals else None
