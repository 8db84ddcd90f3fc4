"""The `trueodds` command. Its imports are light, so that --help is quick."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import fields
from importlib.metadata import version
from importlib.util import find_spec
from typing import Annotated

import typer

from trueodds.engine import StartupError
from trueodds.server.arguments.command import Command, Parsed
from trueodds.server.errors import did_you_mean
from trueodds.server.flags import (
    BatchFlags,
    ChatFlags,
    ClusterFlags,
    CompareFlags,
    EngineFlags,
    PerplexityFlags,
    ServeFlags,
)
from trueodds.server.logs import configure_logging

logger = logging.getLogger(__name__)

_WITH_VARIABLES = {"serve": ServeFlags, "cluster": ClusterFlags, "run-batch": BatchFlags, "perplexity": PerplexityFlags}


def check_environment(environment: Mapping[str, str], kind: type[EngineFlags] = ClusterFlags) -> None:
    """A misspelt or empty variable would otherwise pass for an absent one, and could leave the server open."""
    known = [f"TRUEODDS_{flag.name.upper()}" for flag in fields(kind)]
    for name in ("TRUEODDS_API_KEY", "TRUEODDS_ADMIN_KEY"):
        if name in known and not environment.get(name, "unset").strip():
            raise StartupError(f"{name} is empty. Give it a key, or unset it to serve without one.")
    for name in environment:
        if name.startswith("TRUEODDS_") and name not in known:
            logger.warning("%s is no setting of this command, and is ignored.%s", name, did_you_mean(name, known))


def _run(parsed: Parsed | ChatFlags, **_: object) -> None:
    if isinstance(parsed, ChatFlags):
        from trueodds.server.cli.chat import chat

        return chat(parsed)
    flags, notes = parsed
    configure_logging(getattr(flags, "log_format", "text"), getattr(flags, "log_level", "info"))
    for note in notes:
        logger.info("%s", note)
    if isinstance(flags, CompareFlags):
        from trueodds.server.cli.compare import compare

        return compare(flags)
    if isinstance(flags, PerplexityFlags):
        check_environment(os.environ, PerplexityFlags)
        from trueodds.server.cli.perplexity import perplexity

        return perplexity(flags)
    if isinstance(flags, BatchFlags):
        check_environment(os.environ, BatchFlags)
        from trueodds.server.cli.run_batch import run_batch

        raise typer.Exit(run_batch(flags))
    check_environment(os.environ)  # The two servers may share one environment.
    from trueodds.server.cli import cluster, serve

    if not isinstance(flags, ClusterFlags):
        raise typer.Exit(serve.serve(flags))
    if find_spec("ray") is None:
        raise StartupError("This command needs Ray: install trueodds with its extra, as in pip install '.[ray]'.")
    cluster.serve(flags)


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"trueodds {version('trueodds')}")
        raise typer.Exit


def _root(
    show_version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """An OpenAI-compatible inference server for people who care what the model's probabilities are."""


app = typer.Typer(
    callback=_root,
    result_callback=_run,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # typer's tracebacks can show local variables, and so keys.
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, kind in _WITH_VARIABLES.items():
    text = f"{kind.__doc__}\n\nEvery flag is also an environment variable: --threads is TRUEODDS_THREADS."
    app.command(name, cls=Command, help=text, context_settings={"auto_envvar_prefix": "TRUEODDS"})(kind)
app.command("compare", cls=Command, help=CompareFlags.__doc__)(CompareFlags)
app.command("chat", help=ChatFlags.__doc__)(ChatFlags)


def main() -> None:
    try:
        app()
    except StartupError as error:
        sys.exit(f"error: {error}")
