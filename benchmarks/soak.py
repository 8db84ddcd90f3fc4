"""`make soak`: a crowd of unruly clients on one server, with a KV pool small enough to preempt."""

import argparse
import http.client
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing import get_context

import psutil

from benchmarks.crowd import CLIENT_TIMEOUT, PATIENCE, Fault, Json, Visitor
from benchmarks.report import table
from benchmarks.workloads import MODEL
from tests.server.process import COMMAND, Server, held, metric, samples_of

FLAGS = f"--port 0 --kv-cache-memory 192MiB --max-waiting-sequences 128 --client-timeout {CLIENT_TIMEOUT}"
WARM_UP_SHARE = 0.25
MAX_MEMORY_SPREAD = 0.05
MAX_HEALTH_SECONDS = 0.1
_PROBE_SECONDS = 0.05
_SETTLING_SECONDS = 2  # For the engine to hear of the last clients' leaving.


@dataclass(frozen=True)
class Probe:
    seconds: float
    status: int
    resident_bytes: int


def watch(port: int, pid: int, seconds: float) -> list[Probe]:
    """Run it in a process of its own, or it would time the crowd's threads too."""
    probes, server, end = [], psutil.Process(pid), time.monotonic() + seconds
    while (started := time.monotonic()) < end:
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as link:
            link.request("GET", "/health")
            status = link.getresponse().status
        probes.append(Probe(time.monotonic() - started, status, server.memory_info().rss))
        time.sleep(_PROBE_SECONDS)
    return probes


def besiege(server: Server, clients: int, seconds: float) -> tuple[list[Probe], Counter[str], list[str]]:
    """Returns the health probes, the count of each kind of request, and the faults that clients saw."""
    closing_time = threading.Event()
    visits: list[str] = []
    faults: list[str] = []

    def keep_visiting(seed: int, witness: Json) -> None:
        visitor = Visitor(server.port, seed, closing_time, witness)
        while not closing_time.is_set():
            try:
                visits.append(visitor.visit())
            except (Fault, OSError, ValueError, http.client.HTTPException) as fault:
                faults.append(repr(fault))
                closing_time.wait(1)

    alone = Visitor(server.port, 0, closing_time).hear_witness()
    with ProcessPoolExecutor(1, get_context("spawn")) as watcher, ThreadPoolExecutor(clients) as crowd:
        watcher.submit(int).result()  # Its start is slow.
        visitors = [crowd.submit(keep_visiting, seed, alone) for seed in range(clients)]
        try:
            probes = watcher.submit(watch, server.port, server.process.pid, seconds).result()
        finally:
            closing_time.set()
    for visitor in visitors:
        visitor.result()
    return probes, Counter(visits), faults


def soak(server: Server, clients: int, seconds: float) -> bool:
    probes, visits, faults = besiege(server, clients, seconds)
    time.sleep(_SETTLING_SECONDS)
    with server.client() as client:
        left = held(client)
        preemptions = metric(client, "vllm:num_preemptions_total")
        tokens = metric(client, "vllm:generation_tokens_total")
        failed = sum(s.value for s in samples_of(client) if s.labels.get("status", "").startswith("5"))
    server.process.terminate()
    status, tracebacks = server.process.wait(PATIENCE), server.log.count("Traceback")

    memory = [probe.resident_bytes / 2**20 for probe in probes[int(len(probes) * WARM_UP_SHARE) :]]
    spread = max(memory) / min(memory) - 1
    p99 = statistics.quantiles([probe.seconds for probe in probes], n=100, method="inclusive")[-1]
    checks = [
        ("5xx replies", f"{failed:.0f}", not failed),
        ("Faults that clients saw", f"{len(faults)}", not faults),
        ("Tracebacks in the log", f"{tracebacks}", not tracebacks),
        ("Preemptions", f"{preemptions:,.0f}", preemptions > 0),
        ("Rows and blocks left held", f"{left:.0f}", not left),
        (
            "Resident MiB after warm-up",
            f"{min(memory):.0f}–{max(memory):.0f}, {spread:.1%}",
            spread <= MAX_MEMORY_SPREAD,
        ),
        ("/health p99", f"{p99 * 1000:.0f} ms", p99 < MAX_HEALTH_SECONDS and {p.status for p in probes} == {200}),
        ("Exit status after SIGTERM", f"{status}", status == 0),
    ]
    print(f"{clients} clients for {seconds:g} s; {tokens:,.0f} tokens generated.\n")
    print(table(["Clients", "Requests"], [(kind, f"{count:,}") for kind, count in visits.most_common()]), end="\n\n")
    print(table(["Check", "Found", ""], [(name, found, "ok" if ok else "FAILED") for name, found, ok in checks]))
    for fault, count in Counter(faults).most_common(5):
        print(f"{count} × {fault}")
    if tracebacks:
        print(server.log[server.log.index("Traceback") :][:4000])
    return all(ok for *_, ok in checks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--clients", type=int, default=200)
    options, flags = parser.parse_known_args()
    command = [COMMAND, "serve", MODEL, *FLAGS.split(), *flags]
    with tempfile.TemporaryDirectory() as folder, Server(folder, command) as server:
        passed = soak(server, options.clients, options.seconds)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
