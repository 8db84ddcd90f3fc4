import typer

from trueodds.server.cli import app


def read(command, *words):
    """The flags that `trueodds COMMAND WORDS` would run with, and the notes that it would log."""
    group = typer.main.get_command(app)
    group._result_callback = None
    return group([command, *map(str, words)], standalone_mode=False)
