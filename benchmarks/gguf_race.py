"""One Q4_K_M file, served by trueodds and by llama.cpp: speed, distance from the file's own odds, memory and start."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks import contenders
from benchmarks.field import Entry
from benchmarks.race import Results, processor, throughput
from benchmarks.report import medians
from benchmarks.workloads import LARGE_MODEL, LARGE_RACE, MODEL
from trueodds.engine import Engine, EngineConfig

KIND = "Q4_K_M"


def gguf_race(rounds: int, peers: bool) -> str:
    file = contenders.gguf_file(KIND, LARGE_MODEL)
    serve = partial(contenders.trueodds, "--no-speculation")
    entries = [
        Entry("trueodds", 32, partial(serve, model=str(file)), "fp32"),
        Entry("trueodds int8", 4, partial(serve, "--arithmetic", "int8", model=str(file)), "int8"),
        *([Entry("llama.cpp", 4, partial(contenders.llama_cpp, KIND, LARGE_MODEL))] if peers else []),
    ]
    starts = _start_seconds([MODEL, str(file)], rounds)
    share, results = _weight_bytes(file) / file.stat().st_size, Results(str(file))
    with ExitStack() as stack:
        field = {entry.name: stack.enter_context(entry.start()) for entry in entries}
        for name, contender in field.items():
            results.compare(name, contender)  # First, since it is also a warm-up.
        for _ in range(rounds):
            for title, workload in LARGE_RACE.items():
                for name, contender in field.items():
                    results.time(name, contender, title, workload)
    facts = (
        f"The file has {file.stat().st_size / 1e6:,.0f} MB, and loading it adds {share:.2f} times that to the resident "
        f"memory. A second start takes {starts[1]:.1f} s, and the 135M model's {starts[0]:.1f} s."
    )
    return f"{processor()} {medians(rounds)}\n\n{throughput(entries, results.standings(), [])}\n\n{facts}"


def _start_seconds(models: list[str], rounds: int) -> list[float]:
    """The first round compiles, and does not count."""

    def seconds(model: str) -> float:
        with contenders.trueodds("--arithmetic", "int8", model=model) as server:
            assert server.process is not None
            return server.process.start_seconds

    return [median(own[1:]) for own in zip(*(map(seconds, models) for _ in range(rounds + 1)), strict=True)]


def _weight_bytes(file: Path) -> int:
    resident: dict[str, int] = {}
    config = EngineConfig(str(file), device="cpu", arithmetic="int8")
    Engine(config, progress=lambda stage: resident.update({stage: psutil.Process().memory_info().rss}))
    return resident["Warming up"] - resident["Loading weights"]
