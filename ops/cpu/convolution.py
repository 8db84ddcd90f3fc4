"""A short causal convolution. A task takes some channels of one span, and slides a window down its tokens."""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, address, decode
from trueodds.ops.cpu.elementary import silu
from trueodds.ops.cpu.jit import native
from trueodds.ops.cpu.simd import at, fma, load, load_first, prefetch, splat, store, store_first
from trueodds.ops.cpu.states import States, count_spans
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.paging import NO_SLOT

CHANNELS = 256  # Of one task.


class ConvolveCall(NamedTuple):
    x: Floats
    out: Floats
    windows: Floats  # [threads, taps, CHANNELS]
    weight: Floats
    bias: Floats
    taps: int
    channels: int
    silu: int
    states: States  # Each [taps - 1, channels]: the last inputs, oldest first.


def run_convolve(arguments: int, tokens: int, team: int) -> int:
    call = decode(arguments, ConvolveCall)
    spans, parts = count_spans(call.states, tokens), -(-call.channels // CHANNELS)
    if spans < 0:
        return 1
    for_each(team, spans * parts, _convolve, (arguments, spans))
    return 0


@native
def _convolve(task: int, thread: int, arguments: int, spans: int) -> None:
    call = decode(arguments, ConvolveCall)
    states, first, span, channels = call.states, task // spans * CHANNELS, task % spans, call.channels
    width, window, last = (
        min(CHANNELS, channels - first),
        at(call.windows, thread * call.taps * CHANNELS),
        call.taps - 1,
    )
    slot = states.loads[states.starts[span]]
    for tap in range(last):
        saved = at(states.data, slot * states.floats + tap * channels + first)
        for column in range(0, width, LANES):
            left = 0 if slot == NO_SLOT else width - column
            store(window, (tap + 1) * CHANNELS + column, load_first(saved, column, left, 0.0))
    for token in range(states.starts[span], states.starts[span + 1]):
        for column in range(0, width, LANES):
            left, own = width - column, token * channels + first + column
            prefetch(call.x, own + 2 * channels)
            total = load_first(call.bias, first + column, left, 0.0) if address(call.bias) else splat(np.float32(0))
            for tap in range(call.taps):
                seen = load(window, (tap + 1) * CHANNELS + column) if tap < last else load_first(call.x, own, left, 0.0)
                store(window, tap * CHANNELS + column, seen)
                total = fma(seen, load_first(call.weight, tap * channels + first + column, left, 0.0), total)
            store_first(call.out, own, left, silu(total) if call.silu else total)
        if states.saves[token] != NO_SLOT:
            for tap in range(last):
                saved = at(states.data, states.saves[token] * states.floats + tap * channels + first)
                for column in range(0, width, LANES):
                    store_first(saved, column, width - column, load(window, (tap + 1) * CHANNELS + column))
