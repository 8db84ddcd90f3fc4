"""Files that the formats' own tools make. `make test-formats` fetches those."""

import json
import subprocess
import sys

import pytest

from benchmarks.llama_tools import ENVIRONMENT


@pytest.fixture(scope="session")
def convert():
    """From a tiny checkpoint to a GGUF file beside it."""
    command = [sys.executable, "-m", "tests.formats.convert_tiny"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=ENVIRONMENT, text=True, **pipes) as converter:

        def run(folder, kind, *flags):
            file = folder.with_name(f"{folder.name}-{kind}.gguf")
            (folder / "tokenizer.model").touch()
            arguments = [str(folder), "--outtype", kind, "--outfile", str(file), *flags]
            print(json.dumps(arguments), file=converter.stdin, flush=True)
            failure = json.loads(converter.stdout.readline())
            (folder / "tokenizer.model").unlink()
            assert not failure, failure
            return file

        yield run
