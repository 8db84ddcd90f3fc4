"""One step's tokens, flat, as the kernels read them. Every tensor is int32 on the kernels' device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trueodds.ops.paging import StateSlots
from trueodds.ops.transfer import upload


class Span(NamedTuple):
    """Consecutive positions of the sequence in `row` of the state table."""

    row: int
    start: int
    length: int


@dataclass(frozen=True)
class Spans:
    """T tokens of S sequences, one sequence after another. No span is empty."""

    positions: Tensor  # [T]
    rows: Tensor  # [T]
    starts: Tensor  # [S + 1], where each span begins among the T
    block_table: Tensor  # [table rows, blocks]; position p of row r is in block block_table[r, p // BLOCK_SIZE]
    host: Sequence[Span]  # The same spans, for choosing a launch without a sync.


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [T]
    tokens: Spans
    outputs: Spans  # The O tokens whose final hidden state is wanted: a suffix of each span. O may be 0.
    output_index: Tensor  # [O], where they are among the T
    loads: Tensor  # [T]: at a span's first token, the slot of the recurrent state before it
    saves: Tensor  # [T]: the slot for the state after each token, or NO_SLOT


def make_batch(
    token_ids: Sequence[int],
    spans: Sequence[Span],
    outputs: Sequence[int],
    block_table: Tensor,
    states: Sequence[StateSlots] = (),
) -> Batch:
    """Sends a batch to `block_table`'s device in one copy. `outputs[i]` counts the wanted last tokens of `spans[i]`."""
    wanted: list[Span] = []
    index: list[int] = []
    end = 0
    for span, count in zip(spans, outputs, strict=True):
        end += span.length
        if count:
            wanted.append(Span(span.row, span.start + span.length - count, count))
            index += range(end - count, end)
    columns = [token_ids, index, *_slots(spans, states, end), *_flatten(spans), *_flatten(wanted)]
    ids, output_index, loads, saves, *flat = upload(block_table.device, *(np.asarray(it, np.int32) for it in columns))
    return Batch(
        ids,
        Spans(flat[0], flat[1], flat[2], block_table, spans),
        Spans(flat[3], flat[4], flat[5], block_table, wanted),
        output_index,
        loads,
        saves,
    )


def _slots(spans: Sequence[Span], states: Sequence[StateSlots], tokens: int) -> NDArray[np.int32]:
    slots, first = np.zeros((2, tokens), np.int32), 0
    for span, (load, saves) in zip(spans, states, strict=bool(states)):
        slots[0, first] = load
        for position, slot in saves.items():
            slots[1, first + position - span.start] = slot
        first += span.length
    return slots


def _flatten(spans: Sequence[Span]) -> tuple[list[int], list[int], list[int]]:
    positions: list[int] = []
    rows: list[int] = []
    starts = [0]
    for row, start, length in spans:
        positions += range(start, start + length)
        rows += [row] * length
        starts.append(len(rows))
    return positions, rows, starts
