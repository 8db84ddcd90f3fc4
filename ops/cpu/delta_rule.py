"""The gated delta rule in its step form, for prefill too: the papers' chunked form would give other bits.

A task takes one head of one span. The columns of a head's state never meet, so it is kept in strips, and a strip stays
in the nearest cache for all of the span's tokens.
"""

import math
from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, decode
from trueodds.ops.cpu.elementary import exp, log, silu
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.norms import NormFields, moments, normed, row_sum
from trueodds.ops.cpu.simd import Pointer, Vector, at, fma, load_first, prefetch, reduce_max, splat, store_first
from trueodds.ops.cpu.states import States, count_spans
from trueodds.ops.cpu.target import LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.paging import NO_SLOT
from trueodds.ops.protocol import UNIT_EPS

STRIP = 4 * LANES  # Four chains of multiply-adds hide each other's latency.
_FORGOTTEN = -40.0  # A decay below e to this power is 0. Otherwise it would make subnormals, which are slow.

Strip = tuple[Vector, Vector, Vector, Vector]


class DeltaCall(NamedTuple):
    qkv: Floats
    gates: Floats
    out: Floats
    strips: Floats  # [threads, key_dim, STRIP], for the state after a token that does not save it.
    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    log_rates: Floats
    step_biases: Floats
    norm: NormFields
    states: States  # Each [heads][strips][key_dim][the strip's columns].


def run_delta(arguments: int, tokens: int, team: int) -> int:
    call = decode(arguments, DeltaCall)
    spans = count_spans(call.states, tokens)
    if spans < 0:
        return 1
    for_each(team, spans * call.heads, _run_head, (arguments, spans))
    return 0


@native
def _run_head(task: int, thread: int, arguments: int, spans: int) -> None:
    call = decode(arguments, DeltaCall)
    states, head, span, value_dim = call.states, task // spans, task % spans, call.value_dim
    first, end = states.starts[span], states.starts[span + 1]
    unsaved = at(call.strips, thread * call.key_dim * STRIP)
    for column in range(0, value_dim, STRIP):
        width, place = min(STRIP, value_dim - column), (head * value_dim + column) * call.key_dim
        state = at(states.data, states.loads[first] * states.floats + place)
        if states.loads[first] == NO_SLOT:
            state = unsaved
            for index in range(call.key_dim * width):
                state[index] = 0
        # What this thread probably loads next, to be fetched while the first token computes.
        following = at(state, call.key_dim * width)
        if column + STRIP >= value_dim:
            slot, other = states.loads[states.starts[(task + 1) % spans]], (task + 1) // spans
            following = at(states.data, slot * states.floats + other * value_dim * call.key_dim)
        for token in range(first, end):
            slot = states.saves[token]
            after = unsaved if slot == NO_SLOT else at(states.data, slot * states.floats + place)
            _step(call, token, head, column, width, state, after, following if token + 1 == end else after)
            state = after
    for token in range(first, end):
        out = at(call.out, (token * call.heads + head) * value_dim)
        z = at(call.gates, token * call.heads * (value_dim + 2) + head * value_dim)
        mean, factor = moments(out, value_dim, call.norm)
        for column in range(0, value_dim, LANES):
            gate = silu(load_first(z, column, value_dim - column, 0.0))
            store_first(out, column, value_dim - column, normed(out, column, value_dim, call.norm, mean, factor) * gate)


@inline
def _step(
    call: DeltaCall, token: int, head: int, column: int, width: int, state: Pointer, after: Pointer, fetch: Pointer
) -> None:
    """after = decay * state + key * (value - decay * key @ state) * strength, and out = query @ after."""
    key_width, value_width = call.key_heads * call.key_dim, call.heads * call.value_dim
    qkv, zero = at(call.qkv, token * (2 * key_width + value_width)), splat(np.float32(0))
    query = at(qkv, head // (call.heads // call.key_heads) * call.key_dim)
    key, values = at(query, key_width), at(qkv, 2 * key_width + head * call.value_dim + column)
    for ahead in range(0, call.key_dim, LANES):
        prefetch(query, 2 * key_width + value_width + ahead)
        prefetch(key, 2 * key_width + value_width + ahead)
    unit, query_unit = _unit(key, call.key_dim), np.float32(_unit(query, call.key_dim) / math.sqrt(call.key_dim))
    decay, strength = _gates(call, at(call.gates, token * (value_width + 2 * call.heads) + value_width), head)

    recalled = zero, zero, zero, zero
    for row in range(call.key_dim):
        recalled = _fma(_load(at(state, row * width), width), key[row], recalled)
    delta = _times(_fma(recalled, -decay * unit, _load(values, width)), strength * unit)
    out = zero, zero, zero, zero
    for row in range(call.key_dim):
        for line in range(0, STRIP, 16):
            prefetch(fetch, row * width + line)
        updated = _fma(delta, key[row], _times(_load(at(state, row * width), width), decay))
        _store(at(after, row * width), width, updated)
        out = _fma(updated, query[row], out)
    _store(at(call.out, token * value_width + head * call.value_dim + column), width, _times(out, query_unit))


@inline
def _unit(x: Pointer, width: int) -> np.float32:
    return np.float32(1 / math.sqrt(row_sum(x, width, np.float32(0), True) + UNIT_EPS))


@inline
def _gates(call: DeltaCall, b_and_a: Pointer, head: int) -> tuple[np.float32, np.float32]:
    """The state's decay, and the strength of what is written to it."""
    a = b_and_a[call.heads + head] + call.step_biases[head]
    exponent = -_exp(call.log_rates[head]) * (max(a, 0.0) + log(1.0 + float(_exp(-abs(a)))))
    decay = np.float32(0) if exponent < _FORGOTTEN else _exp(np.float32(exponent))
    return decay, np.float32(1 / (1 + _exp(-b_and_a[head])))


@inline
def _exp(x: np.float32) -> np.float32:
    return np.float32(reduce_max(exp(splat(x))))


@inline
def _load(row: Pointer, width: int) -> Strip:
    return (
        load_first(row, 0, width, 0.0),
        load_first(row, LANES, width - LANES, 0.0),
        load_first(row, 2 * LANES, width - 2 * LANES, 0.0),
        load_first(row, 3 * LANES, width - 3 * LANES, 0.0),
    )


@inline
def _store(row: Pointer, width: int, strip: Strip) -> None:
    store_first(row, 0, width, strip[0])
    store_first(row, LANES, width - LANES, strip[1])
    store_first(row, 2 * LANES, width - 2 * LANES, strip[2])
    store_first(row, 3 * LANES, width - 3 * LANES, strip[3])


@inline
def _times(strip: Strip, factor: np.float32) -> Strip:
    return strip[0] * factor, strip[1] * factor, strip[2] * factor, strip[3] * factor


@inline
def _fma(strip: Strip, factor: np.float32, addend: Strip) -> Strip:
    return (
        fma(strip[0], factor, addend[0]),
        fma(strip[1], factor, addend[1]),
        fma(strip[2], factor, addend[2]),
        fma(strip[3], factor, addend[3]),
    )
