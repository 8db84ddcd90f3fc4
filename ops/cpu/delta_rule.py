"""The gated delta rule in its step form, for prefill too: the papers' chunked form would give other bits.

A task takes one head of one span. The columns of a head's state never meet, so it is kept in strips, and a strip stays
in the nearest cache for a run of tokens.
"""

import math
from typing import NamedTuple

import numpy as np

from trueodds.ops.cpu.calls import Floats, decode, on_stack
from trueodds.ops.cpu.elementary import exp, log, silu
from trueodds.ops.cpu.jit import inline, native
from trueodds.ops.cpu.norms import NormFields, moments, normed, row_sum
from trueodds.ops.cpu.simd import Pointer, Vector, at, fma, load_first, prefetch, reduce_max, splat, store_first
from trueodds.ops.cpu.states import States, count_spans
from trueodds.ops.cpu.target import CACHE_LINE, LANES
from trueodds.ops.cpu.workers import for_each
from trueodds.ops.paging import NO_SLOT
from trueodds.ops.protocol import UNIT_EPS

_STRIP, _RUN = 2 * LANES, 16
_RUN_FACTORS = 4 * _RUN
_FORGOTTEN = -40.0  # A decay below e to this power is 0. Otherwise it would make subnormals, which are slow.


class DeltaCall(NamedTuple):
    qkv: Floats
    gates: Floats
    out: Floats
    unsaved: Floats  # [threads, key_dim * value_dim], for the state after a token that does not save it.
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
    call, factors = decode(arguments, DeltaCall), on_stack(_RUN_FACTORS, np.float32)
    states, head, span, size = call.states, task // spans, task % spans, call.key_dim * call.value_dim
    start, end, unsaved = states.starts[span], states.starts[span + 1], at(call.unsaved, thread * size)
    if states.loads[start] == NO_SLOT:
        for index in range(size):
            unsaved[index] = 0
    # What this thread probably loads next.
    following = at(
        states.data, states.loads[states.starts[(task + 1) % spans]] * states.floats + (task + 1) // spans * size
    )
    for first in range(start, end, _RUN):
        stop = min(first + _RUN, end)
        for token in range(first, stop):
            _find_factors(call, token, head, at(factors, 4 * (token - first)))
        for column in range(0, call.value_dim, _STRIP):
            width, place = min(_STRIP, call.value_dim - column), column * call.key_dim
            for token in range(first, stop):
                slot, own = (
                    states.loads[start] if token == start else states.saves[token - 1],
                    at(factors, 4 * (token - first)),
                )
                before = at(_state(call, slot, head, unsaved), place)
                after = at(_state(call, states.saves[token], head, unsaved), place)
                ahead = at(before, width * call.key_dim) if column + width < call.value_dim else following
                if width < _STRIP:  # In the others, constants compile the masks and the fetching away.
                    _step(call, token, head, column, width, own, before, after, ahead, False)
                elif token == start:
                    _step(call, token, head, column, _STRIP, own, before, after, ahead, True)
                else:
                    _step(call, token, head, column, _STRIP, own, before, after, ahead, False)
        for token in range(first, stop):
            _norm_and_gate(call, token, head)


@inline
def _state(call: DeltaCall, slot: int, head: int, unsaved: Pointer) -> Pointer:
    if slot == NO_SLOT:
        return unsaved
    return at(call.states.data, slot * call.states.floats + head * call.key_dim * call.value_dim)


@inline
def _inputs(call: DeltaCall, token: int, head: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """Its query, key, value and z."""
    key_width, own = call.key_heads * call.key_dim, head * call.value_dim
    qkv = at(call.qkv, token * (2 * key_width + call.heads * call.value_dim))
    query = at(qkv, head // (call.heads // call.key_heads) * call.key_dim)
    z = at(call.gates, token * call.heads * (call.value_dim + 2) + own)
    return query, at(query, key_width), at(qkv, 2 * key_width + own), z


@inline
def _find_factors(call: DeltaCall, token: int, head: int, factors: Pointer) -> None:
    """Of the state, of what the key recalls, of what is written, and of what the query reads."""
    query, key, value, z = _inputs(call, token, head)
    for column in range(0, call.value_dim, CACHE_LINE // 4):
        prefetch(value, column)
        prefetch(z, column)
        prefetch(call.out, (token * call.heads + head) * call.value_dim + column)
    decay, strength = _gates(call, at(z, (call.heads - head) * call.value_dim), head)
    unit = _unit(key, call.key_dim)
    factors[0], factors[1], factors[2] = decay, -decay * unit, strength * unit
    factors[3] = _unit(query, call.key_dim) / math.sqrt(call.key_dim)


@inline
def _step(
    call: DeltaCall,
    token: int,
    head: int,
    column: int,
    width: int,
    factors: Pointer,
    before: Pointer,
    after: Pointer,
    ahead: Pointer,
    fetch: bool,
) -> None:
    """For a strip: after = decay * before + key * (value - decay * key @ before) * strength; out = query @ after."""
    (query, key, value, _), zero, decay = _inputs(call, token, head), splat(np.float32(0)), factors[0]
    left, right = zero, zero
    for row in range(call.key_dim):
        low, high = _load(at(before, row * width), width)
        left, right = fma(low, key[row], left), fma(high, key[row], right)
    low, high = _load(at(value, column), width)
    left_delta, right_delta = fma(left, factors[1], low) * factors[2], fma(right, factors[1], high) * factors[2]
    left, right = zero, zero
    for row in range(call.key_dim):
        for line in range(0, _STRIP if fetch else 0, CACHE_LINE // 4):
            prefetch(ahead, row * width + line)
        low, high = _load(at(before, row * width), width)
        low, high = fma(left_delta, key[row], low * decay), fma(right_delta, key[row], high * decay)
        _store(at(after, row * width), width, low, high)
        left, right = fma(low, query[row], left), fma(high, query[row], right)
    out = at(call.out, (token * call.heads + head) * call.value_dim + column)
    _store(out, width, left * factors[3], right * factors[3])


@inline
def _norm_and_gate(call: DeltaCall, token: int, head: int) -> None:
    width, z = call.value_dim, _inputs(call, token, head)[3]
    out = at(call.out, (token * call.heads + head) * width)
    mean, factor = moments(out, width, call.norm)
    for column in range(0, width, LANES):
        gate = silu(load_first(z, column, width - column, 0.0))
        store_first(out, column, width - column, normed(out, column, width, call.norm, mean, factor) * gate)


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
def _load(row: Pointer, width: int) -> tuple[Vector, Vector]:
    return load_first(row, 0, width, 0.0), load_first(row, LANES, width - LANES, 0.0)


@inline
def _store(row: Pointer, width: int, low: Vector, high: Vector) -> None:
    store_first(row, 0, width, low)
    store_first(row, LANES, width - LANES, high)
