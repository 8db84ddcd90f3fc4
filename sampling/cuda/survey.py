"""The one full read of the logits, split over the vocabulary, and the sum of what its tiles found."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from trueodds.sampling import results
from trueodds.sampling.cuda.keys import id_of, key_of
from trueodds.sampling.cuda.layout import (
    DETAIL,
    GROUP,
    MAX_TILES,
    MIN_P,
    NONE,
    TEMPERATURE,
    TILE_GROUPS,
    TOP_K,
    TOP_P,
)
from trueodds.sampling.cuda.noise import gumbel
from trueodds.sampling.cuda.views import Inputs, View, load_float, load_groups, open_view

NO_FAULT, NO_TOKEN_LEFT, NOT_FINITE = map(tl.constexpr, (results.NO_FAULT, results.NO_TOKEN_LEFT, results.NOT_FINITE))
LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
# A view's summaries are fp32 [6, MAX_TILES]. A token's gap is its value less the peak, and its weight is exp(gap).
# MASS sums the weights, and MOMENT weight * gap. LEAD is the best gap plus noise, and LEADER is its id.
PEAK, MASS, LEAD, LEADER, MOMENT, FINITE, SUMMARY_WORDS = (tl.constexpr(i * MAX_TILES.value) for i in range(7))


class Totals(NamedTuple):
    peak: tl.tensor
    mass: tl.tensor
    fault: tl.tensor


@triton.jit(do_not_specialize=["token_limit"])
def survey(
    logits: tl.tensor,
    steered: tl.tensor,
    views: tl.tensor,
    extras: tl.tensor,
    settings: tl.tensor,
    marks: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,
    vocab_size: tl.tensor,
    token_limit: tl.tensor,
    summaries: tl.tensor,
    group_keys: tl.tensor,
) -> None:
    """Grid (views, tiles). A group's key has its best value and its first id, so none of its tokens is above it."""
    inputs = Inputs(logits, steered, views, extras, settings, marks, bias, counts, vocab_size, token_limit)
    index, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    view = open_view(inputs, index)
    group_count = tl.cdiv(vocab_size, GROUP)
    groups = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    ids, stored, values = load_groups(view, groups, groups < group_count)
    maxima = tl.max(values, 1)
    tl.store(group_keys + index * group_count + groups, key_of(maxima, groups * GROUP), groups < group_count)

    summary = summaries + index * SUMMARY_WORDS + tile
    peak = tl.maximum(tl.max(maxima), LOWEST)
    gaps = values - peak
    # A NaN or +inf, masked or not, makes the mass NaN, which is how a fault is seen.
    weights = tl.where(stored < float("inf"), tl.exp(gaps), float("nan"))
    tl.store(summary + PEAK, peak)
    tl.store(summary + MASS, tl.sum(weights))
    if is_unfiltered_draw(view):
        if tl.load(view.settings + DETAIL) != 0:
            tl.store(summary + MOMENT, tl.sum(weights * tl.maximum(gaps, LOWEST)))
            tl.store(summary + FINITE, tl.sum((values >= LOWEST).to(tl.float32)))
        if load_float(view.settings + TEMPERATURE) > 0:
            gaps += gumbel(view.settings, view.position, ids)
        lead = tl.max(gaps)
        tl.store(summary + LEAD, lead)
        tl.store(summary + LEADER, tl.min(tl.where(gaps == lead, ids, vocab_size)).to(tl.float32))


@triton.jit
def is_unfiltered_draw(view: View) -> tl.tensor:
    """Such a draw is made in the survey itself, tile by tile."""
    draws = view.row != NONE
    min_p = tl.load(view.settings + MIN_P, draws, 0).to(tl.float32, bitcast=True)
    top_p = tl.load(view.settings + TOP_P, draws, 0).to(tl.float32, bitcast=True)
    return draws & (min_p == 0) & (top_p == 1) & (tl.load(view.settings + TOP_K, draws, 0) == 0)


@triton.jit
def load_tiles(field: tl.tensor, vocab_size: tl.tensor, other: tl.constexpr) -> tl.tensor:
    tiles = tl.arange(0, MAX_TILES)
    return tl.load(field + tiles, tiles * (TILE_GROUPS * GROUP) < vocab_size, other)


@triton.jit
def add_up(summary: tl.tensor, vocab_size: tl.tensor) -> Totals:
    peaks = load_tiles(summary + PEAK, vocab_size, LOWEST)
    peak = tl.max(peaks)
    mass = tl.sum(load_tiles(summary + MASS, vocab_size, 0.0) * tl.exp(peaks - peak))
    return Totals(peak, mass, tl.where(mass > 0, NO_FAULT, tl.where(mass == 0, NO_TOKEN_LEFT, NOT_FINITE)))


@triton.jit
def surveyed_draw(view: View, summary: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An unfiltered draw's token; and with `logprobs_detail`, its row's moment and count of finite values."""
    gaps = tl.maximum(load_tiles(summary + PEAK, view.vocab_size, LOWEST) - peak, LOWEST)
    leads = load_tiles(summary + LEAD, view.vocab_size, -float("inf")) + gaps
    token = id_of(tl.max(key_of(leads, load_tiles(summary + LEADER, view.vocab_size, 0.0).to(tl.int32))))
    moment, finite = 0.0, 0
    if tl.load(view.settings + DETAIL) != 0:
        scales = tl.exp(gaps)
        moments = load_tiles(summary + MOMENT, view.vocab_size, 0.0) * scales
        moment = tl.sum(moments + load_tiles(summary + MASS, view.vocab_size, 0.0) * (scales * gaps))
        finite = tl.sum(load_tiles(summary + FINITE, view.vocab_size, 0.0)).to(tl.int32)
    return token, moment, finite
