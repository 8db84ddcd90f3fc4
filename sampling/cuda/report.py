"""Logprobs of a job's token, of its alternatives or named ids, and its rank."""

from typing import NamedTuple

import triton
import triton.language as tl

from trueodds.sampling.cuda.candidates import Lists, list_candidates
from trueodds.sampling.cuda.keys import CHUNK, NO_KEY, cut, id_of, key_of, load_chunk, value_of
from trueodds.sampling.cuda.layout import ENTRY_WORDS, GROUP, ID, MERIT, REPORTED, TILE_GROUPS
from trueodds.sampling.cuda.views import View, load_groups, load_tokens, store_float


class Scale(NamedTuple):
    """How a logprobs mode turns a view's values into what it reports."""

    least: tl.tensor  # Keys below it are reported as -inf.
    peak: tl.tensor  # Separate from `log_mass`, whose low bits a large peak would swallow.
    log_mass: tl.tensor


@triton.jit
def reported(scale: Scale, keys: tl.tensor) -> tl.tensor:
    return tl.where(keys >= scale.least, value_of(keys) - scale.peak - scale.log_mass, -float("inf"))


@triton.jit
def load_keys(view: View, ids: tl.tensor) -> tl.tensor:
    _, values = load_tokens(view, ids // GROUP, ids % GROUP, ids < view.vocab_size)
    return key_of(values, ids)


@triton.jit
def write_entries(entries: tl.tensor, scale: Scale, keys: tl.tensor, merits: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(entries + ID, id_of(keys), wanted)
    store_float(entries + MERIT, merits, wanted)
    store_float(entries + REPORTED, reported(scale, keys), wanted)


@triton.jit
def write_named(view: View, scale: Scale, named: tl.tensor, width: tl.tensor, entries: tl.tensor) -> None:
    for start in range(0, width, CHUNK):
        places = start + tl.arange(0, CHUNK)
        keys = load_keys(view, tl.load(named + places, places < width, view.vocab_size))
        # Equal merits leave them in their own order.
        write_entries(entries + places * ENTRY_WORDS, scale, keys, tl.zeros([CHUNK], tl.float32), places < width)


@triton.jit
def write_best(
    view: View, group_keys: tl.tensor, lists: Lists, peak: tl.tensor, scale: Scale, width: tl.tensor, entries: tl.tensor
) -> tl.tensor:
    """Writes the best `width` tokens, and returns how many of them are finite."""
    goal = width.to(tl.float32)
    length = list_candidates(view, group_keys, lists, peak, tl.full([], -float("inf"), tl.float32), goal, False)
    least = tl.full([], NO_KEY + 1, tl.int64)
    if width < length:
        least = cut(lists.tokens, length, peak, goal, False, True)
    written, finite = 0, 0
    for start in range(0, length, CHUNK):
        keys = load_chunk(lists.tokens, start, length)
        best, values = keys >= least, value_of(keys)
        places = written + tl.cumsum(best.to(tl.int32), 0) - 1
        write_entries(entries + places * ENTRY_WORDS, scale, keys, values, best)
        written += tl.sum(best.to(tl.int32))
        finite += tl.sum((best & (values > -float("inf"))).to(tl.int32))
    return finite


@triton.jit
def rank_of(view: View, group_keys: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Uses no list, so any number of jobs may share the view."""
    group_count = tl.cdiv(view.vocab_size, GROUP)
    rank = 1
    for start in range(0, group_count, TILE_GROUPS):
        groups = start + tl.arange(0, TILE_GROUPS)
        above = tl.load(group_keys + groups, groups < group_count, NO_KEY) > key
        if tl.max(above.to(tl.int32)) != 0:
            ids, _, values = load_groups(view, groups, above)
            rank += tl.sum((above[:, None] & (key_of(values, ids) > key)).to(tl.int32))
    return rank


@triton.jit
def write_bitmask(view: View, group_keys: tl.tensor, least: tl.tensor, words: tl.tensor) -> None:
    """Of the finite tokens whose keys reach `least`."""
    group_count = tl.cdiv(view.vocab_size, GROUP)
    for start in range(0, group_count, TILE_GROUPS):
        groups = start + tl.arange(0, TILE_GROUPS)
        exists = groups < group_count
        ids, _, values = load_groups(view, groups, exists & (tl.load(group_keys + groups, exists, NO_KEY) >= least))
        kept = (values > -float("inf")) & (key_of(values, ids) >= least)
        tl.store(words + groups, tl.sum(kept.to(tl.int32) << (ids % GROUP), 1), exists)
