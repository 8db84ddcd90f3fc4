"""This machine's two ceilings, and the best rate that they allow a workload."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from trueodds.engine.host import usable_cores
from trueodds.ops.cpu import emit
from trueodds.ops.cpu.coded import Layout
from trueodds.ops.cpu.formats import PANEL
from trueodds.ops.cpu.jit import jit
from trueodds.ops.cpu.products import FLOATS, FP32, WORDS
from trueodds.ops.cpu.routines import choose_layout
from trueodds.ops.cpu.simd import load, prefetch, reduce_sum, splat
from trueodds.ops.cpu.target import LANES
from trueodds.ops.protocol import Arithmetic

LAYOUTS: dict[Arithmetic, Layout] = {
    "fp32": choose_layout(torch.bfloat16, "fp32"),
    "bf16": choose_layout(torch.bfloat16, "bf16"),
    "int8": choose_layout(torch.int8, "int8"),
}
_CHAINS, _ROUNDS = 12, 10_000_000


@dataclass(frozen=True)
class Sizes:
    """What a model's limits depend on. Each is over all its layers."""

    body: float  # Parameters that every token passes through.
    head: float  # Parameters that only a token with logits needs.
    pair_flops: int  # For one query and one key.
    kv_bytes: int  # For one token, in fp32.
    recurrent_flops: int = 0  # For one token.
    state_bytes: int = 0  # Of one sequence's recurrent state.


SMOLLM2_135M = Sizes(body=106.2e6, head=28.3e6, pair_flops=4 * 576 * 30, kv_bytes=2 * 192 * 30 * 4)


@dataclass(frozen=True)
class Machine:
    read_gbps: float
    gops: dict[Arithmetic, float]  # The peak of the instructions that each setting multiplies with.
    # Whose limits it gives.
    arithmetic: Arithmetic = "fp32"
    model: Sizes = SMOLLM2_135M

    def step_seconds(self, tokens: int, logits: int, pairs: float, cached: int = 0, states: int = 0) -> float:
        """The longer of a step's arithmetic and its reading: the weights once, its KV and its recurrent states.

        Attention and recurrences are in fp32.
        """
        model, layout = self.model, LAYOUTS[self.arithmetic]
        kv_bytes = model.kv_bytes / (1 if self.arithmetic == "fp32" else 2)
        products = 2 * (model.body * tokens + model.head * logits) / self.gops[self.arithmetic]
        mixing = (model.pair_flops * pairs + model.recurrent_flops * tokens) / self.gops["fp32"]
        weights = (model.body + model.head) * layout.chunk_bytes / (layout.chunk * PANEL)
        read = weights + kv_bytes * cached + model.state_bytes * states
        return max(products + mixing, read / self.read_gbps) / 1e9

    def generation_seconds(self, streams: int, prompt: int, new: int) -> float:
        prefill = self.step_seconds(streams * prompt, streams, streams * prompt * (prompt + 1) / 2)
        contexts = (streams * length for length in range(prompt + 1, prompt + new))
        return prefill + sum(self.step_seconds(streams, streams, context, context, streams) for context in contexts)


def measure_machine() -> Machine:
    """On all cores. Each is the median of several tries, as the workloads' rates are, for the fastest way to read."""
    cores = usable_cores()
    floats = np.ones((cores, max(2**27 // cores, 2**24)), np.float32)  # Far larger than any cache.
    reads = max(_runs_a_second(partial(_read, floats, streams), cores) for streams in (1, 2, 4))

    def peak(index: int, layout: Layout) -> float:
        runs = _runs_a_second(lambda core: _multiply(index, np.zeros((_CHAINS + 1) * LANES, np.int32)), cores)
        return runs * _ROUNDS * _CHAINS * LANES * layout.product.per_lane * 2 / 1e9

    peaks = {name: peak(index, layout) for index, (name, layout) in enumerate(LAYOUTS.items())}
    return Machine(reads * floats[0].nbytes / 1e9, peaks)


def median_machine(machines: Sequence[Machine]) -> Machine:
    gops = {name: median(one.gops[name] for one in machines) for name in LAYOUTS}
    return Machine(median(one.read_gbps for one in machines), gops)


def _runs_a_second(work: Callable[[int], object], cores: int) -> float:
    """Each core is timed by itself: one clock for all would count every core at the pace of the slowest."""

    def rate(core: int) -> float:
        start = time.perf_counter()
        work(core)
        return 1 / (time.perf_counter() - start)

    with ThreadPoolExecutor(cores) as pool:
        return median(sum(pool.map(rate, range(cores))) for _ in range(15))


@jit
def _read(rows: NDArray[np.float32], streams: int, core: int) -> float:
    """Sums a core's row from several places at once. How many read fastest depends on the processor."""
    floats = rows[core]
    length, total = floats.size // streams, splat(np.float32(0))
    for step in range(0, length - 64, 64):
        for at in range(step, streams * length, length):
            for line in range(0, 64, 16):
                prefetch(floats, at + line + 768)
            part = load(floats, at)
            for lane in range(LANES, 64, LANES):
                part += load(floats, at + lane)
            total += part
    return float(reduce_sum(total))


@jit
def _multiply(layout_index: int, memory: NDArray[np.int32]) -> None:
    _chains(layout_index, memory.ctypes.data)


@emit.primitive
def _chains(typing: Any, layout_index: Any, address: Any) -> emit.Definition:
    """Independent chains of a format's product, all in registers. Each sum is its own factor, so nothing is hoisted."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        products = [layout.product for layout in LAYOUTS.values()]
        for case in emit.cases(builder, values[0], range(len(products))):
            product, kind = products[case], WORDS if products[case].numbers.startswith("int") else FLOATS
            x, *places = (emit.offset(builder, values[1], 4 * LANES * at) for at in range(_CHAINS + 1))
            word = emit.read(builder, x, WORDS)
            cells = [cgutils.alloca_once_value(builder, emit.read(builder, place, kind)) for place in places]
            with emit.loop(builder, 0, _ROUNDS):
                for cell in cells:
                    sums = builder.load(cell)
                    added = product.add(
                        builder, sums, builder.bitcast(sums, FLOATS if product is FP32 else WORDS), word
                    )
                    builder.store(builder.bitcast(added, kind), cell)
            for cell, place in zip(cells, places, strict=True):
                emit.write(builder, place, builder.load(cell))

    return types.void(types.int64, types.int64), lower
