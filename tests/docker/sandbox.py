"""Follows the Dockerfile without a Docker engine. This machine's /usr and Python stand in for the base image."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYTHON = Path(sys.base_prefix)
# How this machine reaches its package index and the model hub.
_NETWORK_VARIABLES = ("PIP_", "HF_HUB_", "HF_ENDPOINT", "SSL_CERT_", "REQUESTS_CA_", "HTTPS_PROXY", "https_proxy")
_BASE = ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", str(PYTHON)]
_BASE += [links for links in os.environ.get("PIP_FIND_LINKS", "").split() if links.startswith("/")]


def instructions(target):
    """Each (keyword, text) of a stage, after those of the stage that it starts from."""
    stages = {}
    for line in (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ").splitlines():
        keyword, _, text = line.partition(" ")
        if keyword == "FROM":
            parent, _, name = text.partition(" AS ")
            stage = stages[name] = list(stages.get(parent, ()))
        elif keyword.isupper():
            stage.append((keyword, text))
    return stages[target]


def write_context(folder):
    """What .dockerignore lets through."""
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            _copy(ROOT / line[1:], folder / line[1:])
    return folder


class Image:
    def __init__(self, folder, target, arguments):
        self.root = folder / "root"
        for mount in _BASE:  # bubblewrap would make their parents private to root.
            (self.root / mount[1:]).mkdir(parents=True, exist_ok=True)
        self.environment = {name: value for name, value in os.environ.items() if name.startswith(_NETWORK_VARIABLES)}
        self.declared = {}
        context = write_context(folder / "context")
        for keyword, text in instructions(target):
            if keyword == "ENV":
                self.environment |= dict(word.split("=", 1) for word in shlex.split(text))
            elif keyword == "ARG":
                name, _, default = text.partition("=")
                self.environment[name] = arguments.get(name, default)
            elif keyword == "COPY":
                *sources, destination = text.split()
                for source in sources:
                    _copy(context / source, self.root / destination[1:] / Path(source).name)
            elif keyword == "RUN":
                self._run(text)
            else:
                assert keyword in ("VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "USER"), f"Cannot follow {keyword}."
                self.declared[keyword] = text

    def command(self, keyword, uid, variables):
        """As `docker run --read-only --tmpfs /tmp --user UID` would run ENTRYPOINT or HEALTHCHECK."""
        volume, text = self.declared["VOLUME"], self.declared[keyword]
        mounts = ["--ro-bind", self.root, "/", "--bind", self.root / volume[1:], volume]
        stranger = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--no-new-privs"]
        words = json.loads(text[text.index("[") :])
        return [*_sandbox(mounts, self.environment | {"HOME": "/"} | variables), *stranger, *words]

    def _run(self, script):
        path = self.environment["PATH"].replace("/usr/local/bin", f"{PYTHON}/bin:/usr/local/bin")
        environment = self.environment | {"HOME": "/tmp", "PATH": path}
        subprocess.run([*_sandbox(["--bind", self.root, "/"], environment), "sh", "-c", script], check=True)


def _sandbox(mounts, environment):
    words = ["bwrap", *mounts, "--unshare-pid", "--as-pid-1", "--die-with-parent", "--chdir", "/", "--clearenv"]
    words += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]
    for folder in _BASE:
        words += ["--ro-bind-try", folder, folder]
    for name, value in environment.items():
        words += ["--setenv", name, value]
    return words


def _copy(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, destination)
