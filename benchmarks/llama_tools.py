"""llama.cpp's own tools for making GGUF files, where `make format-tools` puts them."""

import os
import subprocess
import sys
from pathlib import Path

TOOLS = Path(__file__).parent.parent / ".venv-formats"
SOURCE = TOOLS / "source/vendor/llama.cpp"
# The converter runs in this environment, with a few more packages.
ENVIRONMENT = os.environ | {"PYTHONPATH": str(TOOLS / "packages"), "HF_HUB_OFFLINE": "1"}


def convert(folder: Path, kind: str, out: Path) -> None:
    """`kind` is F32, F16, BF16 or Q8_0."""
    script = SOURCE / "convert_hf_to_gguf.py"
    run(sys.executable, script, folder, "--outtype", kind.lower(), "--outfile", out)


def quantize(source: Path, kind: str, out: Path, *flags: str) -> None:
    run(TOOLS / "programs/bin/llama-quantize", *flags, source, out, kind)


def run(*command: str | Path) -> None:
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-3000:]}")
