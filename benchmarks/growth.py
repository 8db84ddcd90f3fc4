"""Speed and memory at ten times the size, each on a fresh server."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import contenders
from benchmarks.contenders import Server
from benchmarks.limits import SMOLLM2_135M, measure_machine, median_machine
from benchmarks.report import figure, table
from benchmarks.workloads import BATCH, PREFILL

_LONG = 8000


def growth(rounds: int) -> str:
    """The small size and the limit are medians of `rounds`, taken around one run of the large."""
    rows = []
    sizes = {
        "160 streams": (BATCH, replace(BATCH, streams=160)),
        f"{_LONG:,}-token prompt": (PREFILL, replace(PREFILL, prompt=_LONG)),
    }
    for title, (small, large) in sizes.items():
        with contenders.trueodds("--no-speculation") as server, contenders.turn(server):
            base, machines = [], []
            for index in range(rounds):
                machines.append(measure_machine())
                if index == rounds // 2:
                    rate, grown = with_peak_growth(server, partial(large.rate, server.client))
                base.append(small.rate(server.client))
        machine = median_machine(machines)
        shares = median(base) / small.limit(machine), rate / large.limit(machine)
        kv = large.streams * (large.prompt + large.new) * SMOLLM2_135M.kv_bytes
        change = f"{shares[1] / shares[0] - 1:+.0%}"
        rows.append([title, figure(rate), *(f"{share:.0%}" for share in shares), change, *_megabytes(grown, kv)])
    head = ["", "Tokens/s", "Share at the small size", "Share", "Change", "Memory added, MB", "Its KV, MB"]
    return table(head, rows)


def with_peak_growth(server: Server, run: Callable[[], float]) -> tuple[float, int]:
    """What `run` returns, and how far the server's resident memory rose meanwhile."""
    assert server.process is not None
    resident, done = server.process.resident_bytes, threading.Event()
    seen = [resident()]

    def watch() -> None:
        while not done.wait(0.05):
            seen.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return run(), max(*seen, resident()) - seen[0]
    finally:
        done.set()
        watcher.join()


def _megabytes(*counts: float) -> list[str]:
    return [f"{count / 1e6:,.0f}" for count in counts]
