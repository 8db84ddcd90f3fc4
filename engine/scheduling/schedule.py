"""What the scheduler asks of the runner for one step, and what comes back. A slot is block id * BLOCK_SIZE + offset."""

from collections.abc import Sequence as Items
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.engine.scheduling.pacing import Work
from trueodds.engine.scheduling.pooled import PoolJob
from trueodds.engine.scheduling.prefix_cache import BlockTable, ScoreRun
from trueodds.engine.scheduling.scores import ScoreJob
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.ops.paging import StateSlots
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.results import Sample, Scores


class Chunk(NamedTuple):
    """Tokens to run through the model. A PLACEHOLDER is the row's last draw, which is still on the device."""

    row: int
    start: int
    token_ids: list[int]
    output_slots: list[int]  # Where the hidden states of its last tokens go.
    states: StateSlots | None
    # Only for a model that reads a whole sequence at once.
    token_types: Items[int] = ()  # Empty is all 0.
    after_outputs: int = 0  # Tokens that follow those outputs.


class Draw(NamedTuple):
    """The token at `position`, from the hidden state in slots[0]. The other slots are those of the `draft` after it."""

    sequence: Sequence
    position: int
    slots: list[int]
    draft: list[int]


@dataclass(frozen=True)
class Decodes:
    """A chunk and a draw for each of B steady rows. The token that goes through the model is the row's last draw."""

    rows: NDArray[np.int32]
    positions: NDArray[np.int32]  # Of that token.
    slots: NDArray[np.int32]
    states: NDArray[np.int32]  # The slots of their recurrent states, which are updated in place.
    entries: NDArray[np.int64]  # For `SteadyRows` to know them again, as are the sequences.
    sequences: NDArray[np.object_]
    masked: NDArray[np.bool_]  # Whether its steering has a mask for each draw.

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, order: NDArray[np.intp]) -> "Decodes":
        return Decodes(*(column[order] for column in vars(self).values()))


_NONE = np.empty(0, np.int32)
NO_DECODES = Decodes(_NONE, _NONE, _NONE, _NONE, np.empty(0, np.int64), np.empty(0, object), np.empty(0, np.bool_))


@dataclass
class Schedule:
    vacated_rows: list[int] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    # Changes to the device's two tables, by row and block index.
    new_blocks: dict[tuple[int, int], int] = field(default_factory=dict)
    new_pages: dict[tuple[int, int], int] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    scores: list[ScoreJob] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    decodes: Decodes = NO_DECODES
    scored_only: list[Sequence] = field(default_factory=list)  # They end with this step, without a token.
    pools: list[PoolJob] = field(default_factory=list)  # So do these, with a vector.
    work: Work = field(default_factory=Work)

    @property
    def ending(self) -> list[Sequence]:
        """Those that draw no token."""
        return [*self.scored_only, *(job.sequence for job in self.pools)]

    def publish(self, row: int, table: BlockTable) -> None:
        """Takes the blocks and pages that the device has not been told of."""
        for index in range(table.published, len(table.blocks)):
            self.new_blocks[row, index] = table.blocks[index].id
        for index, page in table.new_pages.items():
            self.new_pages[row, index] = page
        table.published = len(table.blocks)
        table.new_pages.clear()


Scored = list[tuple[ScoreRun, Scores]]
Drawn = list[tuple[Draw, Sample | SteeringFault]]
