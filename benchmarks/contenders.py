"""What is raced: servers that the benchmark starts, peers' libraries, and servers given by URL."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import psutil

from benchmarks import llama_tools
from benchmarks.client import Client, together
from benchmarks.divergence import LISTED, Logprobs, listed_logprobs
from benchmarks.workloads import LOADED_FIELDS, MODEL, Generation, Scoring
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.host import usable_cores

ROOT = Path(__file__).parent.parent
PEERS = ROOT / "benchmarks/peers"
VLLM, VLLM_CUDA = ROOT / ".venv-vllm", ROOT / ".venv-vllm-cuda"
LLAMA_CPP, OPENVINO = ROOT / ".venv-llamacpp", ROOT / ".venv-openvino"
_QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_WARM_UP = Generation(streams=2, prompt=16, new=4, fields=LOADED_FIELDS)
_START_SECONDS = 900


@dataclass
class Process:
    """A child and its descendants. It is paused between its turns, since some servers spin while idle."""

    child: subprocess.Popen[str]
    start_seconds: float = 0

    def resident_bytes(self) -> int:
        return sum(member.memory_info().rss for member in self._family())

    def send(self, number: signal.Signals) -> None:
        with suppress(psutil.NoSuchProcess):
            for member in self._family():
                member.send_signal(number)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.send(signal.SIGCONT)
        try:
            yield
        finally:
            self.send(signal.SIGSTOP)

    def _family(self) -> list[psutil.Process]:
        head = psutil.Process(self.child.pid)
        return [head, *head.children(recursive=True)]


class Contender(Protocol):
    @property
    def process(self) -> Process | None: ...

    def rate(self, workload: Generation | Scoring) -> float | None:
        """None if it cannot run the workload."""

    def arrivals(self, workload: Generation) -> list[list[float]]:
        """For each stream, the seconds from the request to each token."""

    def logprobs(self, ids: list[int], vocab_size: int) -> Logprobs | None:
        """None if it does not give them."""


@dataclass(frozen=True)
class Server:
    client: Client
    process: Process | None = None

    def rate(self, workload: Generation | Scoring) -> float:
        return workload.rate(self.client)

    def arrivals(self, workload: Generation) -> list[list[float]]:
        return [times[: workload.new] for times in together(self.client.arrivals, workload.bodies())]

    def logprobs(self, ids: list[int], vocab_size: int) -> Logprobs | None:
        if self.process is None:  # Another's server may have any limit, or any model.
            return None
        [choice] = self.client.complete({"prompt": ids, "max_tokens": 1, "prompt_logprobs": LISTED})["choices"]
        logprobs = np.full((len(ids) - 1, vocab_size), np.nan, np.float32)
        for row, listed in zip(logprobs, choice["prompt_logprobs"][1:], strict=True):
            row[list(map(int, listed))] = [entry["logprob"] for entry in listed.values()]
        return logprobs


@dataclass(frozen=True)
class Library:
    """A peer behind a driver in `peers/`. It has no HTTP to serve and is asked for no sampling: both favour it."""

    process: Process

    def rate(self, workload: Generation | Scoring) -> float | None:
        if not isinstance(workload, Generation) or workload.fields:
            return None
        return workload.units / max(times[-1] for times in self.arrivals(workload))

    def arrivals(self, workload: Generation) -> list[list[float]]:
        times = self._ask("generate", prompts=[body["prompt"] for body in workload.bodies()], new=workload.new)
        if list(map(len, times)) != [workload.new] * workload.streams:
            raise RuntimeError(f"The peer made {list(map(len, times))} tokens.")
        return list(times)

    def logprobs(self, ids: list[int], vocab_size: int) -> Logprobs:
        with tempfile.NamedTemporaryFile(suffix=".npy") as file:
            self._ask("save_logits", ids=ids[:-1], logits_file=file.name)
            return listed_logprobs(np.load(file.name))

    def _ask(self, method: str, **arguments: object) -> Any:
        child = self.process.child
        assert child.stdin is not None and child.stdout is not None
        print(json.dumps({"method": method, **arguments}), file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())


@contextmanager
def trueodds(*flags: str, model: str = MODEL, device: str = "cpu") -> Iterator[Server]:
    with serve([str(Path(sys.executable).with_name("trueodds")), "serve", model, "--device", device, *flags]) as server:
        yield server


@contextmanager
def running_at(url: str) -> Iterator[Server]:
    yield Server(Client(url))


@contextmanager
def vllm(dtype: str, model: str, *more: str, environment: Path = VLLM) -> Iterator[Server]:
    settings = {
        **_QUIET,
        # On a card it compiles kernels with the tools that pip put beside it.
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        # By default it keeps a core for its front end, which on a small machine costs it dearly.
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    }
    flags = ["--host", "127.0.0.1", "--dtype", dtype, "--served-model-name", model]
    flags += ["--max-model-len", "4096", "--max-logprobs", str(LISTED)]
    with serve([str(environment / "bin/vllm"), "serve", _model_folder(model), *flags, *more], settings) as server:
        yield server


def llama_cpp(weights: str, model: str, greedy: bool = False) -> AbstractContextManager[Library]:
    return _drive(LLAMA_CPP, "drive_llama_cpp.py", gguf_file(weights, model), *(["--greedy"] if greedy else []))


def gguf_file(kind: str, model: str) -> Path:
    write = partial(llama_tools.convert, Path(_model_folder(model)), kind)
    if kind not in ("F16", "BF16", "Q8_0"):
        write = partial(llama_tools.quantize, gguf_file("BF16", model), kind)
    return _converted(llama_tools.TOOLS / f"{Path(model).name}-{kind}.gguf", write)


def openvino(weights: str, model: str) -> AbstractContextManager[Library]:
    export = [str(OPENVINO / "bin/optimum-cli"), "export", "openvino", "--model", _model_folder(model)]
    export += ["--task", "text-generation-with-past", "--weight-format", weights]

    def write(out: Path) -> None:
        subprocess.run([*export, str(out)], check=True, stdout=sys.stderr, env=os.environ | _QUIET)

    return _drive(OPENVINO, "drive_openvino.py", _converted(OPENVINO / f"{Path(model).name}-{weights}", write))


def _converted(path: Path, write: Callable[[Path], None]) -> Path:
    """Calls `write` with a path, unless it has run to its end before."""
    if not path.exists():
        unfinished = path.with_name(f"{path.name}.part")
        write(unfinished)
        unfinished.rename(path)
    return path


@contextmanager
def _drive(environment: Path, driver: str, model: Path, *flags: str) -> Iterator[Library]:
    started = time.perf_counter()
    command = [str(environment / "bin/python"), str(PEERS / driver), str(model), str(usable_cores()), *flags]
    with _running(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)) as process:
        contender = Library(process)
        contender.arrivals(_WARM_UP)
        process.start_seconds = time.perf_counter() - started
        process.send(signal.SIGSTOP)
        yield contender


@contextmanager
def turn(contender: Contender) -> Iterator[None]:
    if contender.process is None:
        yield
    else:
        with contender.process.turn():
            yield


@contextmanager
def serve(command: Sequence[str], settings: dict[str, str] | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    started, environment = time.perf_counter(), os.environ | (settings or {})
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=environment, text=True)
        with _running(child) as process:
            while (client := _connect(port)) is None:
                if child.poll() is not None or time.perf_counter() - started > _START_SECONDS:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.05)
            process.start_seconds = time.perf_counter() - started
            if client.generates:
                _WARM_UP.rate(client)
            process.send(signal.SIGSTOP)
            yield Server(client, process)


@contextmanager
def _running(child: subprocess.Popen[str]) -> Iterator[Process]:
    with child:
        process = Process(child)
        try:
            yield process
        finally:
            process.send(signal.SIGKILL)


def _connect(port: int) -> Client | None:
    try:
        return Client(f"http://127.0.0.1:{port}")
    except OSError:
        return None


def _model_folder(model: str) -> str:
    return str(Checkpoint.open(model).folder)
