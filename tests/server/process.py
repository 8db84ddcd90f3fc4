"""The real command in a process of its own, and what tests and the soak ask of it."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

COMMAND = str(Path(sys.executable).with_name("trueodds"))
PROCESSORS = Path(__file__).with_name("processors.py")
SLOW, FATAL, HANGING = (f"{name.lower()}={PROCESSORS}:{name}" for name in ("Slow", "Fatal", "Hanging"))
PATIENCE = 300  # Seconds. A first start compiles the kernels.


def wait_for(condition: Callable[[], Any], what: str) -> Any:
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < PATIENCE, f"Gave up waiting for {what}."
        time.sleep(min(0.05 + waited / 20, 2))  # Asking takes time from what is awaited.
    return result


def strict_json(text: str) -> Any:
    def refuse(word: str) -> NoReturn:
        raise AssertionError(f"{word} is not JSON.")

    return json.loads(text, parse_constant=refuse)


def events_of(lines: Iterable[str]) -> Iterator[Any]:
    """The JSON of each server-sent event among `lines`."""
    return (strict_json(line[6:]) for line in lines if line.startswith("data: ") and line != "data: [DONE]")


def samples_of(client: httpx.Client) -> list[Sample]:
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def metric(client: httpx.Client, name: str, **labels: str) -> float:
    values = [s.value for s in samples_of(client) if s.name == name and labels.items() <= s.labels.items()]
    assert values, f"There is no metric {name} with {labels}."
    return sum(values)


def held(client: httpx.Client) -> float:
    """Rows, places in the queue and KV blocks."""
    names = ("vllm:num_requests_running", "vllm:num_requests_waiting", "trueodds:kv_blocks_held")
    values = [sample.value for sample in samples_of(client) if sample.name in names]
    assert len(values) >= len(names)
    return sum(values)


def wait_until_idle(client: httpx.Client) -> None:
    wait_for(lambda: not held(client), "rows and blocks to be freed")


class Server:
    """A context manager that returns once `command` has logged its address."""

    def __init__(self, folder: Path | str, command: Iterable[object], env: Mapping[str, str] | None = None) -> None:
        self._log_file = Path(folder) / "server.log"
        with self._log_file.open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command], stdout=log, stderr=log, env={**os.environ, **(env or {})}
            )

    def __enter__(self) -> Self:
        try:
            self.url = wait_for(self._logged_url, "the server to start")
        except BaseException:
            self.__exit__()
            raise
        self.port = int(self.url.rpartition(":")[2])
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    def client(self, key: str | None = None, **settings: Any) -> httpx.Client:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        settings.setdefault("verify", False)  # Plain HTTP needs no certificates, which are slow to load.
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False, **settings)

    def _logged_url(self) -> str | None:
        assert self.process.poll() is None, self.log
        found = re.search(r"Ready in .*? at (https?://[\w.]+:\d+)", self.log)
        return found[1] if found else None


def serve(folder: Path | str, model: Path | str, *flags: object, env: Mapping[str, str] | None = None) -> Server:
    small = ["--port", 0, "--threads", 1, "--device", "cpu", "--kv-cache-memory", "8MiB"]
    return Server(folder, [COMMAND, "serve", model, *small, *flags], env)


def slow_stream(max_tokens: int, **fields: Any) -> dict[str, Any]:
    """A request that takes 10 ms a token, asleep. Its server needs `--logits-processor SLOW`."""
    steering = {"ignore_eos": True, "allowed_token_ids": [100], "logits_processors": [{"name": "slow"}]}
    return {"prompt": "Hi", "stream": True, "max_tokens": max_tokens, **steering, **fields}
