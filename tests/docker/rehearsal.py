"""`make test-image`: the CPU image's own install, start and health commands, on a read-only root."""

import os
import pwd
import shutil
import subprocess

import psutil
import pytest

from tests.docker.sandbox import Image
from tests.server.process import PATIENCE, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UID = 54321
QUESTION = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8, "seed": 1, "logprobs": True}


@pytest.fixture
def image(tmp_path):
    assert os.geteuid() == 0 and shutil.which("bwrap"), "This needs root, to become another user, and bubblewrap."
    return Image(tmp_path, "cpu", {"TORCH_INDEX": os.environ.get("TORCH_INDEX", "")})


def start_ask_and_stop(image, folder, variables):
    def health():
        return subprocess.run(image.command("HEALTHCHECK", UID, {"TRUEODDS_PORT": str(server.port)})).returncode

    local = {"TRUEODDS_MODEL": MODEL, "TRUEODDS_HOST": "127.0.0.1", "TRUEODDS_PORT": "0"}
    with Server(folder, image.command("ENTRYPOINT", UID, local | variables)) as server, server.client() as client:
        choices = client.post("/v1/chat/completions", json=QUESTION).raise_for_status().json()["choices"]
        assert client.get("/").status_code == 200, "The package lacks the playground's files."
        assert health() == 0
        [first] = psutil.Process(server.process.pid).children()
        assert first.uids().real == UID
        first.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert health() == 1
    print(server.log)
    assert "warning" not in server.log.lower()
    return choices


def test_the_image_serves_as_any_user_and_keeps_its_model_and_kernels_on_the_volume(image, tmp_path):
    def kernels():
        return {file: file.stat().st_mtime_ns for file in (image.root / "data/numba").rglob("*.nbc")}

    assert UID not in {user.pw_uid for user in pwd.getpwall()}
    assert int(image.declared["USER"].partition(":")[0]) != 0
    first, compiled = start_ask_and_stop(image, tmp_path, {}), kernels()
    assert compiled
    assert start_ask_and_stop(image, tmp_path, {"HF_HUB_OFFLINE": "1"}) == first
    assert kernels() == compiled, "The second start compiled again."
    shutil.rmtree(image.root)  # Gigabytes, which pytest would keep.
