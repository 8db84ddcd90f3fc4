"""What a user gets from the wheel or from git, away from the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.process import Server

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FROM_GIT = f"git+{ROOT.as_uri()}"


def run(*command):
    subprocess.run([str(word) for word in command], check=True, timeout=1800)


def built_wheel(pip, folder):
    run(pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, FROM_GIT)
    [wheel] = folder.glob("trueodds-*-py3-none-any.whl")
    return wheel


@pytest.fixture
def environment(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    yield tmp_path / "venv/bin"
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_serves_beside_a_users_own_modules(source, environment, tmp_path, monkeypatch):
    pip = environment / "pip"
    package = built_wheel(pip, tmp_path) if source == "wheel" else FROM_GIT
    run(pip, "install", "--quiet", "--constraint", ROOT / "constraints.txt", package)

    project = tmp_path / "project"
    project.mkdir()
    for name in ("engine", "server", "sampling", "ops"):
        (project / f"{name}.py").write_text("raise SystemExit('A module of the user was imported.')")
    monkeypatch.chdir(project)

    command = [environment / "trueodds", "serve", MODEL, "--port", 0]
    with Server(tmp_path, command, {"PYTHONPATH": str(project)}) as server, server.client() as client:
        question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        reply = client.post("/v1/chat/completions", json=question | {"max_tokens": 12}).raise_for_status().json()
        assert "Paris" in reply["choices"][0]["message"]["content"]

        assert "<title>trueodds playground</title>" in client.get("/").text
        files = [
            path for path in (ROOT / "server/http/playground").iterdir() if re.search(r"\.(js|css|svg)$", path.name)
        ]
        assert files
        for path in files:
            assert client.get(f"/playground/{path.name}").content == path.read_bytes()
