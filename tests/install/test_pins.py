"""Every install that the project describes resolves against PyPI's own builds.

The torch that is installed here proves nothing: a CPU build requires no Triton, so it agrees with any pin of it.
uv reads none of pip's settings, which may lead to such a build, and it downloads only metadata.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docker.sandbox import instructions

ROOT = Path(__file__).parents[2]
PLATFORM = "x86_64-manylinux_2_36"  # The images' Debian 12.


def made_by(target):
    # The formats' tools go to a folder of their own, with no dependencies.
    command = ["make", "--dry-run", "--always-make", "--assume-old=format-tools", target, "TORCH_INDEX="]
    return subprocess.check_output(command, cwd=ROOT, text=True)


def image(target):
    script = "\n".join(text for keyword, text in instructions(target) if keyword == "RUN")
    # Without TORCH_INDEX, and with the files where they are in a checkout.
    return re.sub(r"\$\{TORCH_INDEX.*?\}", "", script).replace("/opt/trueodds/", "").replace("/src", ".")


def resolve(script, python):
    """The versions that the `pip install` commands of `script` would bring together."""
    words = shlex.split(" ".join(re.findall(r"pip install ([^&\n]*)", script)))
    words = [word for word in words if word != "-e" and not word.startswith("--no-")]
    requirements = re.sub(r"(-[cr])\n", r"\1 ", "\n".join(words))
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-config", "--no-python-downloads"]
    command += ["--python-version", python, "--python-platform", PLATFORM, "--no-annotate"]
    done = subprocess.run(command, input=requirements, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return dict(re.findall(r"^([\w.-]+)==(\S+)", done.stdout, re.MULTILINE))


@pytest.mark.parametrize(
    ("commands", "target", "python"),
    [
        *((made_by, "serve", python) for python in ("3.11", "3.12", "3.13", "3.14")),
        (made_by, "test-clients", "3.11"),
        (made_by, "test-cluster", "3.11"),
        (image, "cpu", "3.11"),
        (image, "cuda", "3.11"),
    ],
)
def test_the_pins_agree_with_pypis_torch(commands, target, python):
    versions = resolve(commands(target), python)
    assert f"torch=={versions['torch']}" in (ROOT / "constraints.txt").read_text().split()
    assert {"fastapi", "triton", "nvidia-cublas"} <= versions.keys()
