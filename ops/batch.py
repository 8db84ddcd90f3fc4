"""One step's tokens, flat, as the kernels read them. Every tensor is int32 on the kernels' device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trueodds.ops.paging import StateSlots
from trueodds.ops.transfer import upload


class Span(NamedTuple):
    """Consecutive positions of the sequence in `row` of the state table."""

    row: int
    start: int
    length: int


@dataclass(frozen=True)
class HostSpans:
    """S spans as three arrays [S], so that no step loops over its rows."""

    rows: NDArray[np.int32]
    starts: NDArray[np.int32]
    lengths: NDArray[np.int32]

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "HostSpans":
        return cls(*np.array(spans, np.int32).reshape(-1, 3).T.copy())

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Span]:
        return map(Span, self.rows.tolist(), self.starts.tolist(), self.lengths.tolist())


@dataclass(frozen=True)
class Spans:
    """T tokens of S sequences, one sequence after another. No span is empty."""

    positions: Tensor  # [T]
    rows: Tensor  # [T]
    starts: Tensor  # [S + 1], where each span begins among the T
    block_table: Tensor  # [table rows, blocks]; position p of row r is in block block_table[r, p // BLOCK_SIZE]
    host: HostSpans  # The same spans, for choosing a launch without a sync.


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor  # [T]
    tokens: Spans
    outputs: Spans  # The O tokens whose final hidden state is wanted: a run in each span. O may be 0.
    output_index: Tensor  # [O], where they are among the T
    loads: Tensor  # [T]: at a span's first token, the slot of the recurrent state before it
    saves: Tensor  # [T]: the slot for the state after each token, or NO_SLOT
    token_types: Tensor | None = None  # [T]: which text of a pair each belongs to. Only an encoder reads them.


def make_batch(
    token_ids: ArrayLike,
    spans: HostSpans | Sequence[Span],
    outputs: ArrayLike,
    block_table: Tensor,
    states: Sequence[StateSlots] = (),
    in_place: ArrayLike = (),
    after_outputs: ArrayLike = 0,
) -> Batch:
    """Sends a batch to `block_table`'s device in one copy. `outputs[i]` counts the wanted last tokens of span i.

    The first spans may be single tokens that each update one of the slots `in_place`. `states` is for the others.
    An encoder's spans may go on for so many tokens `after_outputs`.
    """
    host = spans if isinstance(spans, HostSpans) else HostSpans.of(spans)
    ids, counts = np.asarray(token_ids, np.int32), np.asarray(outputs, np.int32)
    flat = _flatten(host, len(ids))
    slots = _slots(host, flat[2], states, np.asarray(in_place, np.int32))
    if (total := int(counts.sum())) == len(ids):
        wanted, columns = host, [np.arange(total, dtype=np.int32)]
    else:
        some = counts.nonzero()[0]
        skipped = (host.lengths - counts - np.asarray(after_outputs, np.int32))[some]
        wanted = HostSpans(host.rows[some], host.starts[some] + skipped, counts[some])
        own = _flatten(wanted, total)
        columns = [_ranges(flat[2][some] + skipped, wanted.lengths, own[2]), *own]
    sent_ids, loads, saves, positions, rows, starts, index, *rest = upload(
        block_table.device, ids, *slots, *flat, *columns
    )
    tokens = Spans(positions, rows, starts, block_table, host)
    narrowed = Spans(rest[0], rest[1], rest[2], block_table, wanted) if rest else tokens
    return Batch(sent_ids, tokens, narrowed, index, loads, saves)


def _slots(
    spans: HostSpans, firsts: NDArray[np.int32], states: Sequence[StateSlots], in_place: NDArray[np.int32]
) -> NDArray[np.int32]:
    slots = np.zeros((2, firsts[-1]), np.int32)
    slots[:, : len(in_place)] = in_place
    for at, (load, saves) in enumerate(states, len(in_place)):
        first, start = int(firsts[at]), int(spans.starts[at])
        slots[0, first] = load
        for position, slot in saves.items():
            slots[1, first + position - start] = slot
    return slots


def _flatten(spans: HostSpans, tokens: int) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """The positions, the rows and the starts of `Spans`."""
    firsts = np.arange(len(spans) + 1, dtype=np.int32)
    if tokens == len(spans):
        return spans.starts, spans.rows, firsts
    spans.lengths.cumsum(out=firsts[1:])
    return _ranges(spans.starts, spans.lengths, firsts), spans.rows.repeat(spans.lengths), firsts


def _ranges(starts: NDArray[np.int32], lengths: NDArray[np.int32], firsts: NDArray[np.int32]) -> NDArray[np.int32]:
    """One range after another. `firsts` [S + 1] is where each begins in the result."""
    ranges = np.arange(firsts[-1], dtype=np.int32)
    ranges += (starts - firsts[:-1]).repeat(lengths)
    return ranges
