"""A short causal convolution. A task takes some channels of one span."""

from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, address, decode
from trueodds.ops.cpu.elementary import silu
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.simd import Pointer, Vector, at, fma, load_first, prefetch, splat, store_first
from trueodds.ops.cpu.states import States, count_spans
from trueodds.ops.cpu.target import CACHE_LINE, LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.paging import NO_SLOT

CHANNELS = 256  # Of one task.
_STRIP = 4 * LANES  # Four chains of multiply-adds hide each other's latency.
_Strip = tuple[Vector, Vector, Vector, Vector]


class ConvolveCall(NamedTuple):
    x: Floats
    out: Floats
    earlier: Floats  # [threads, taps, CHANNELS]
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
    width, start, slot = min(CHANNELS, channels - first), states.starts[span], states.loads[states.starts[span]]
    earlier, past = at(call.earlier, thread * call.taps * CHANNELS), call.taps - 1
    for tap in range(past):  # A copy, since the span may save over it.
        saved = at(states.data, slot * states.floats + tap * channels + first)
        _copy(saved, 0 if slot == NO_SLOT else width, at(earlier, tap * CHANNELS), width)
    following = states.loads[states.starts[(task + 1) % spans]] * states.floats + (task + 1) // spans * CHANNELS
    for tap in range(past):
        for column in range(0, CHANNELS, CACHE_LINE // 4):
            prefetch(states.data, following + tap * channels + column)
    for token in range(start, states.starts[span + 1]):
        for column in range(0, width, _STRIP):
            if column + _STRIP <= width:  # With a constant width, the masks are compiled away.
                _convolve_strip(call, token, start, first + column, _STRIP, at(earlier, column))
            else:
                _convolve_strip(call, token, start, first + column, width - column, at(earlier, column))
        if states.saves[token] != NO_SLOT:
            for tap in range(past):
                saved = at(states.data, states.saves[token] * states.floats + tap * channels + first)
                _copy(_input(call, token + 1 - past + tap, start, first, earlier), width, saved, width)


@inline
def _input(call: ConvolveCall, token: int, start: int, channel: int, earlier: Pointer) -> Pointer:
    """Before the span's `start`, it is from the loaded state."""
    if token < start:
        return at(earlier, (token - start + call.taps - 1) * CHANNELS)
    return at(call.x, token * call.channels + channel)


@inline
def _convolve_strip(call: ConvolveCall, token: int, start: int, channel: int, width: int, earlier: Pointer) -> None:
    for line in range(0, _STRIP, CACHE_LINE // 4):
        prefetch(call.x, (token + 2) * call.channels + channel + line)
        prefetch(call.out, (token + 2) * call.channels + channel + line)
    a = b = c = d = splat(np.float32(0))
    if address(call.bias):
        a, b, c, d = _load(at(call.bias, channel), width)
    for tap in range(call.taps):
        x = _load(_input(call, token + 1 - call.taps + tap, start, channel, earlier), width)
        weight = _load(at(call.weight, tap * call.channels + channel), width)
        a, b, c, d = fma(x[0], weight[0], a), fma(x[1], weight[1], b), fma(x[2], weight[2], c), fma(x[3], weight[3], d)
    if call.silu:
        a, b, c, d = silu(a), silu(b), silu(c), silu(d)
    _store(at(call.out, token * call.channels + channel), width, (a, b, c, d))


@inline
def _copy(source: Pointer, count: int, target: Pointer, width: int) -> None:
    """With zeros after the first `count`."""
    for column in range(0, width, LANES):
        store_first(target, column, width - column, load_first(source, column, count - column, 0.0))


@inline
def _load(row: Pointer, width: int) -> _Strip:
    return (
        load_first(row, 0, width, 0.0),
        load_first(row, LANES, width - LANES, 0.0),
        load_first(row, 2 * LANES, width - 2 * LANES, 0.0),
        load_first(row, 3 * LANES, width - 3 * LANES, 0.0),
    )


@inline
def _store(row: Pointer, width: int, strip: _Strip) -> None:
    store_first(row, 0, width, strip[0])
    store_first(row, LANES, width - LANES, strip[1])
    store_first(row, 2 * LANES, width - 2 * LANES, strip[2])
    store_first(row, 3 * LANES, width - 3 * LANES, strip[3])
