"""What the scheduler asks of the runner for one step, and what comes back. A slot is block id * BLOCK_SIZE + offset."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trueodds.engine.scheduling.carry import Placement
from trueodds.engine.scheduling.pacing import Work
from trueodds.engine.scheduling.prefix_cache import Score
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.results import Sample


class Chunk(NamedTuple):
    """Tokens to run through the model. A PLACEHOLDER is the row's last draw, which is still on the device."""

    row: int
    start: int
    token_ids: list[int]
    output_slots: list[int]  # Where the hidden states of its last tokens go.
    first_new_block: int
    new_blocks: list[int]  # The row's block table from `first_new_block` on.
    placement: Placement


class Draw(NamedTuple):
    """The token at `position`, from the hidden state in slots[0]. The other slots are those of the `draft` after it."""

    sequence: Sequence
    position: int
    slots: list[int]
    draft: list[int]


@dataclass
class Schedule:
    vacated_rows: list[int] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    scores: list[tuple[int, Score]] = field(default_factory=list)  # Each with the slot of its hidden state.
    draws: list[Draw] = field(default_factory=list)
    scored_only: list[Sequence] = field(default_factory=list)  # They end with this step, without a token.
    work: Work = field(default_factory=Work)


Scored = list[tuple[Score, Sample]]
Drawn = list[tuple[Draw, Sample | SteeringFault]]
