"""What a trainer waits for, and what adapters cost."""

import json
import shutil
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch
from safetensors.torch import save_file

from benchmarks import contenders
from benchmarks.client import Json, together
from benchmarks.contenders import Server
from benchmarks.pairs import Ratio, in_turns
from benchmarks.race import processor
from benchmarks.report import figure, medians, table
from benchmarks.workloads import BATCH, MODEL, PREFILL, SOLO, Generation
from trueodds.engine.checkpoint.checkpoint import Checkpoint

_RANK, _ADAPTERS = 16, ("a", "b", "c", "d")
# Alone and greedy, a reply to random ids often loops, and then speculation decides its speed.
_WORKLOADS = {"batch": BATCH, "solo": replace(SOLO, fields={"temperature": 1}), "prefill": PREFILL}
_PLAIN = "No `--enable-lora`"


def measure(rounds: int) -> str:
    checkpoint = Checkpoint.open(MODEL)
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(checkpoint.path, Path(scratch, "weights"))
        for name in _ADAPTERS:
            _write_adapter(checkpoint, Path(scratch, name))
        with contenders.trueodds() as plain, contenders.trueodds("--enable-lora", "--weights-dir", scratch) as live:
            with contenders.turn(live):
                changes = _changes(live, rounds)
            return f"{processor()} {medians(rounds)}\n\n{changes}\n\n{_costs(plain, live, rounds)}"


def _write_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    """On every projection. It is faint, so that replies repeat themselves no more than the base model's do."""
    tensors = {}
    for name, tensor in checkpoint.weights.tensors.items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(_RANK, tensor.shape[1]) / 100
            tensors[f"{module}.lora_B.weight"] = torch.randn(tensor.shape[0], _RANK) / 1000
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))


def _changes(server: Server, rounds: int) -> str:
    def row(title: str, path: str, bodies: list[Json]) -> list[str]:
        assert server.process is not None
        before, seconds = server.process.resident_bytes(), []
        for body in bodies:
            start = time.perf_counter()
            server.client.post(path, body)
            seconds.append(time.perf_counter() - start)
        added = (server.process.resident_bytes() - before) / 1e6
        return [title, f"{median(seconds):.2f}", f"{max(seconds):.2f}", f"{added:.0f}"]

    loads = [{"lora_name": name, "lora_path": name} for name in _ADAPTERS]
    rows = [
        row(f"Whole weights, {rounds} times", "/update_weights", [{"weight_dir": "weights"}] * rounds),
        row(f"{len(loads)} adapters of rank {_RANK}", "/v1/load_lora_adapter", loads),
    ]
    return table(["Loading", "Each, s", "Slowest, s", "Memory added by all, MB"], rows)


def _costs(plain: Server, live: Server, rounds: int) -> str:
    cases = {
        _PLAIN: (plain, (MODEL,)),
        "Adapters loaded, none in use": (live, (MODEL,)),
        "One adapter on all rows": (live, _ADAPTERS[:1]),
        f"{len(_ADAPTERS)} adapters in turn": (live, _ADAPTERS),
    }
    rows = [[name] for name in cases]
    for workload in _WORKLOADS.values():
        runs = {name: partial(_rate, *case, workload) for name, case in cases.items()}
        rates = in_turns(runs, 2 * rounds)
        for row, own in zip(rows, rates.values(), strict=True):
            row += [figure(median(own)), Ratio.of(rates[_PLAIN], own).as_change()]
    return table(["", *(title for name in _WORKLOADS for title in (f"{name}, tokens/s", "Time"))], rows)


def _rate(server: Server, models: tuple[str, ...], workload: Generation) -> float:
    bodies = [body | {"model": models[at % len(models)]} for at, body in enumerate(workload.bodies())]
    with contenders.turn(server):
        start = time.perf_counter()
        together(server.client.complete, bodies)
        return workload.units / (time.perf_counter() - start)
