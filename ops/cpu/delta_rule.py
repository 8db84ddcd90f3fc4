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

Row = tuple[Vector, Vector]  # Of a strip.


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


class Run(NamedTuple):
    """A few tokens, and one strip of a head's state."""

    head: int
    first: int
    stop: int
    column: int
    factors: Pointer  # Four for each token.
    loaded: Pointer  # The head's state before the first.
    unsaved: Pointer
    ahead: Pointer  # To fetch meanwhile.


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
        loaded = _state(call, states.loads[start] if first == start else states.saves[first - 1], head, unsaved)
        for column in range(0, call.value_dim, _STRIP):
            ahead = at(loaded, (column + _STRIP) * call.key_dim) if column + _STRIP < call.value_dim else following
            run = Run(head, first, stop, column, factors, loaded, unsaved, ahead)
            if column + _STRIP <= call.value_dim:  # With a constant width, the masks are compiled away.
                _run_strip(call, run, _STRIP)
            else:
                _run_strip(call, run, call.value_dim - column)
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
def _run_strip(call: DeltaCall, run: Run, width: int) -> None:
    """after = decay * before + key * (value - decay * key @ before) * strength, and out = query @ after."""
    before, key = at(run.loaded, run.column * call.key_dim), _inputs(call, run.first, run.head)[1]
    zeros = splat(np.float32(0)), splat(np.float32(0))
    recalled = zeros
    for row in range(call.key_dim):
        recalled = _fma(_load(at(before, row * width), width), key[row], recalled)
    for token in range(run.first, run.stop):
        (query, key, value, _), factors = _inputs(call, token, run.head), at(run.factors, 4 * (token - run.first))
        after = at(_state(call, call.states.saves[token], run.head, run.unsaved), run.column * call.key_dim)
        delta = _times(_fma(recalled, factors[1], _load(at(value, run.column), width)), factors[2])
        decay, out, recalled = factors[0], zeros, zeros
        if token + 1 < run.stop:  # The same pass recalls for the next token.
            next_key = _inputs(call, token + 1, run.head)[1]
            for row in range(call.key_dim):
                updated = _update(before, after, row * width, width, decay, delta, key[row])
                out, recalled = _fma(updated, query[row], out), _fma(updated, next_key[row], recalled)
        else:
            for row in range(call.key_dim):
                for line in range(0, _STRIP, CACHE_LINE // 4):
                    prefetch(run.ahead, row * width + line)
                out = _fma(_update(before, after, row * width, width, decay, delta, key[row]), query[row], out)
        _store(
            at(call.out, (token * call.heads + run.head) * call.value_dim + run.column), width, _times(out, factors[3])
        )
        before = after


@inline
def _update(before: Pointer, after: Pointer, place: int, width: int, decay: float, delta: Row, key: float) -> Row:
    updated = _fma(delta, key, _times(_load(at(before, place), width), decay))
    _store(at(after, place), width, updated)
    return updated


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
def _load(memory: Pointer, width: int) -> Row:
    return load_first(memory, 0, width, 0.0), load_first(memory, LANES, width - LANES, 0.0)


@inline
def _store(memory: Pointer, width: int, row: Row) -> None:
    store_first(memory, 0, width, row[0])
    store_first(memory, LANES, width - LANES, row[1])


@inline
def _times(row: Row, factor: float) -> Row:
    return row[0] * factor, row[1] * factor


@inline
def _fma(row: Row, factor: float, addend: Row) -> Row:
    return fma(row[0], factor, addend[0]), fma(row[1], factor, addend[1])
