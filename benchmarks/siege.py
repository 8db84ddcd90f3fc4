"""`make siege`: under a memory cap, 200 clients at once send the largest requests that the limits allow."""

import argparse
import http.client
import json
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from pydantic import ByteSize, TypeAdapter

from benchmarks.neighbours import COMPLETIONS, TOKENIZE, encoded, long_lists
from benchmarks.report import table
from benchmarks.workloads import MODEL, random_ids
from tests.server.process import COMMAND, Server, metric, wait_for
from trueodds.server.config import Limits

FLAGS = "--port 0 --cpu-memory 4GiB --kv-cache-memory 512MiB"
PATIENCE = 900
_BODY = Limits.max_body_bytes - 200
_COUNT_TOKENS = "/v1/messages/count_tokens"


def _digits() -> str:
    """Each is a token, and the fox makes every character take four bytes."""
    return "🦊" + "123456789 " * (_BODY // 10)


def _same_prompts(length: int) -> list[list[int]]:
    """The prefix cache computes them once, so that they end in time."""
    return [random_ids(length)] * Limits.max_choices


REQUESTS: dict[str, Callable[[], tuple[str, bytes]]] = {
    "32 MiB of token ids": lambda: (COMPLETIONS, encoded({"prompt": _same_prompts(2750), "max_tokens": 1})),
    "32 MiB to tokenize": lambda: (TOKENIZE, encoded({"prompt": _digits()})),
    "32 MiB in one message": lambda: (_COUNT_TOKENS, encoded({"messages": [{"role": "user", "content": _digits()}]})),
    "a million JSON items": lambda: (
        _COUNT_TOKENS,
        encoded({"messages": [{"role": role, "content": "Hi"} for role in ("user", "assistant")] * 99_990}),
    ),
    "32 MiB to detokenize": lambda: ("/detokenize", encoded({"tokens": [504] * (_BODY // 4)})),
    "2,048 prompts with long lists": lambda: (COMPLETIONS, long_lists("logit_bias", tokens=1).bodies[0]),
    "4 million entries of scores": lambda: (
        COMPLETIONS,
        encoded({"prompt": _same_prompts(975), "max_tokens": 0, "echo": True, "logprobs": 1}),
    ),
    "4 million entries of logprobs": lambda: (
        COMPLETIONS,
        encoded({"prompt": "Hi", "max_tokens": 81, "ignore_eos": True, "logprobs": -1}),
    ),
}


def outcome(port: int, path: str, body: bytes, client: int) -> str:
    try:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as link:
            link.request("POST", path, body)
            reply = link.getresponse()
            if reply.status == 200:
                while reply.read(2**20):
                    continue
                return "answered"
            error = json.load(reply)["error"]
            return "refused" if reply.status == 429 and reply.getheader("retry-after") else f"{reply.status} {error}"
    except (OSError, ValueError, http.client.HTTPException) as fault:
        return repr(fault)


def peak_bytes(pid: int) -> int:
    """Resident, mapped libraries included, since the last call. Linux only."""
    [kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return int(kib) * 1024


def besiege(server: Server, clients: int, only: list[str]) -> bool:
    [planned] = re.findall(r"Memory +up to ([\d.]+ \w+)", server.log)
    plan, rows, passed = TypeAdapter(ByteSize).validate_python(planned), [], True
    for name in only:
        (path, body), started = REQUESTS[name](), time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            outcomes = Counter(pool.map(partial(outcome, server.port, path, body), range(clients)))
        with server.client() as client:
            wait_for(lambda: not metric(client, "trueodds:request_memory_held_bytes"), "the budget to be given back")
        answered, refused, peak = (
            outcomes.pop("answered", 0),
            outcomes.pop("refused", 0),
            peak_bytes(server.process.pid),
        )
        passed &= answered > 0 and not outcomes and peak <= plan
        figures = answered, refused, outcomes.total(), peak // 2**20, round(time.monotonic() - started)
        rows.append([name, *(f"{each:,}" for each in figures)])
        print(*rows[-1], *outcomes, file=sys.stderr, flush=True)
    print(f"{clients} clients at once. The plan allows {planned}.\n")
    print(table(["Each sends", "Answered", "429", "Anything else", "Peak resident MiB", "Seconds"], rows))
    return passed and "Traceback" not in server.log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--only", nargs="+", choices=REQUESTS, default=list(REQUESTS), metavar="REQUEST")
    options, flags = parser.parse_known_args()
    command = [COMMAND, "serve", MODEL, *FLAGS.split(), *flags]
    with tempfile.TemporaryDirectory() as folder, Server(folder, command) as server:
        passed = besiege(server, options.clients, options.only)
    sys.exit("FAILED" if not passed else 0)


if __name__ == "__main__":
    main()
