"""From the command's start to its exit."""

import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import httpx
import pytest

from tests.server.http.guarded import error_of
from tests.server.process import (
    COMMAND,
    FATAL,
    HANGING,
    PATIENCE,
    SLOW,
    events_of,
    metric,
    serve,
    slow_stream,
    wait_for,
)
from trueodds.server import cli
from trueodds.server.cli import serve as command


@pytest.fixture
def refusal(monkeypatch):
    """Runs the command in this process, which has torch loaded already. Returns its last words."""
    monkeypatch.setattr(command, "on_stop_signal", lambda react: None)
    monkeypatch.setattr(cli, "configure_logging", lambda form, level: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["trueodds", "serve", "--port", "0", "--threads", "1", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code.startswith("error: ")
        assert "\n" not in stop.value.code and "EngineConfig" not in stop.value.code
        return stop.value.code

    return run


def test_a_taken_port_gets_one_line_before_any_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        command = [COMMAND, "serve", "./absent", "--port", str(port)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert result.stderr == f"error: Port {port} on 127.0.0.1 is in use; choose another with --port.\n"


@pytest.mark.parametrize("name", ["./absent", "not a name"])
def test_a_wrong_model_gets_one_line(refusal, name):
    assert name in refusal(name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-memory", "1KiB"], "Raise --kv-cache-memory, free some memory, or lower --max-model-len or"),
        (["--max-model-len", "5000"], "--max-model-len 5000 is beyond"),
        (["--kv-cache-memory", "900TiB"], "is free"),
        (["--logits-processor", "mine=absent.py:Mine"], "Cannot load logits processor 'mine'"),
        (["--default-logits-processor", "absent"], "Unknown logits processor"),
    ],
)
def test_a_start_that_cannot_work_gets_one_line(refusal, long_model, flags, cause):
    assert cause in refusal(long_model, *flags)


@pytest.mark.parametrize(
    ("broken", "flags", "cause"),
    [
        ({"tokenizer.json": None}, [], "With --tokenizer"),
        ({"tokenizer.json": '{"version"'}, [], "With --tokenizer"),
        ({}, ["--chat-template", "{% if %}"], "not valid Jinja"),
        ({"generation_config.json": '{"top_p": 7}'}, ["--generation-config", "auto"], "top_p"),
        ({}, ["--lora-modules", "a=./absent"], "--lora-modules a"),
    ],
)
def test_a_mistake_is_found_before_the_weights_are_opened(refusal, long_model, tmp_path, broken, flags, cause):
    folder = shutil.copytree(long_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", *broken))
    for name, text in broken.items():
        if text is not None:
            (folder / name).write_text(text)
    assert cause in refusal(folder, *flags)


def test_a_template_is_read_once_so_it_may_come_through_a_pipe(refusal, long_model):
    readable, writable = os.pipe()
    os.write(writable, b"{% if %}")
    os.close(writable)
    with os.fdopen(readable):
        assert "not valid Jinja" in refusal(long_model, "--chat-template", f"/dev/fd/{readable}")


def test_weights_that_do_not_fit_get_one_line(refusal, long_model, monkeypatch):
    monkeypatch.setattr("trueodds.engine.memory_plan.free_memory", lambda own_limit: 1000)
    assert "The weights need" in refusal(long_model, "--device", "cpu")


def test_help_does_not_wait_for_torch():
    code = "import sys, trueodds.server.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=PATIENCE).returncode == 0


@pytest.fixture(scope="module")
def plain(tmp_path_factory, long_model):
    """A server that the last of its tests stops."""
    flags = ["--logits-processor", SLOW, "--drain-timeout", 5, "--no-playground"]
    with serve(tmp_path_factory.mktemp("plain"), long_model, *flags) as server:
        yield server


def test_a_start_prints_its_plan_and_a_request_that_works(plain):
    assert "KV cache" in plain.log
    _, url, _, body = shlex.split(next(line for line in plain.log.splitlines() if line.startswith("  curl ")))
    with plain.client() as client:
        # With a seed, since a reply that ends at once has no entries.
        assert client.post(url, json=json.loads(body) | {"seed": 1}).json()["choices"][0]["logprobs"]["content"]


def test_the_playground_can_be_left_out(plain, client):
    with plain.client() as without:
        assert (client.get("/").status_code, without.get("/").status_code) == (200, 404)


def test_sigterm_refuses_new_work_drains_up_to_the_deadline_and_exits_0(plain):
    with (
        plain.client() as client,
        client.stream("POST", "/v1/completions", json=slow_stream(4000)) as endless,
        client.stream("POST", "/v1/completions", json=slow_stream(50)) as short,
    ):
        plain.process.terminate()
        wait_for(lambda: "Draining" in plain.log, "the drain")
        for late in (client.get("/health"), client.post("/v1/completions", json={"prompt": "Hi"})):
            assert error_of(late, 503)["code"] == "shutting_down"
        assert list(events_of(short.iter_lines()))[-1]["choices"][0]["finish_reason"] == "length"
        assert "shutting down" in list(events_of(endless.iter_lines()))[-1]["error"]["message"]
    assert plain.process.wait(PATIENCE) == 0
    assert "Traceback" not in plain.log


@pytest.fixture(params=["off", pytest.param("on", marks=pytest.mark.slow)])
def place(request):
    return "--engine-process", request.param


def test_a_dead_engine_fails_its_clients_and_exits_1(tmp_path, long_model, place):
    with (
        serve(tmp_path, long_model, *place, "--logits-processor", SLOW, "--logits-processor", FATAL) as server,
        server.client() as client,
        client.stream("POST", "/v1/completions", json=slow_stream(4000)) as stream,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(client.post, "/v1/completions", json=slow_stream(4000, stream=False))
        wait_for(lambda: metric(client, "vllm:num_requests_running") == 2, "both requests to run")
        client.post("/v1/completions", json=slow_stream(9, logits_processors=[{"name": "fatal"}]))
        assert "died" in list(events_of(stream.iter_lines()))[-1]["error"]["message"]
        assert whole.result().is_server_error
        assert "died" in whole.result().json()["error"]["message"]
        assert server.process.wait(PATIENCE) == 1
        assert "fell off the bus" in server.log


def test_a_step_that_hangs_is_named_and_ends_the_server(tmp_path, long_model, place):
    flags = [*place, "--logits-processor", SLOW, "--logits-processor", HANGING, "--step-timeout", 3]
    with (
        serve(tmp_path, long_model, *flags) as server,
        server.client() as client,
        client.stream("POST", "/v1/completions", json=slow_stream(4000)) as stream,
    ):
        lines = stream.iter_lines()
        assert "error" not in list(islice(events_of(lines), 400))[-1], "Many steps together are no hang."
        hung = client.post("/v1/completions", json={"prompt": "Hi", "logits_processors": [{"name": "hanging"}]})
        assert (hung.status_code, client.get("/health").status_code) == (503, 503)
        assert "died" in list(events_of(lines))[-1]["error"]["message"]
        assert server.process.wait(PATIENCE) == 1
        assert "over 3 s, in the logits processor 'hanging'" in server.log and "time.sleep(3600)" in server.log


@pytest.mark.slow
def test_a_step_that_hangs_with_the_gil_ends_the_server_too(tmp_path, long_model):
    with serve(tmp_path, long_model, "--logits-processor", HANGING, "--step-timeout", 1) as server:
        processors = [{"name": "hanging", "args": {"with_gil": True}}]
        with server.client() as client, pytest.raises(httpx.TransportError):
            client.post("/v1/completions", json={"prompt": "Hi", "logits_processors": processors})
        assert server.process.wait(PATIENCE) == 1 and "processors.py" in server.log
