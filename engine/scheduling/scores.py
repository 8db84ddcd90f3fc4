"""A prompt's scores, in runs of consecutive positions, which the prefix cache keeps and sequences share."""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueodds.engine.joined import Joined
from trueodds.engine.scheduling.prefix_cache import Block, BlockTable, ScoreRun
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.prefixes import common_length
from trueodds.sampling.results import Samples, Scores, TokenLogprobs

# A wider score is made anew from the cached hidden state, so that the memory plan can count on this size.
MAX_CACHED_ALTERNATIVES = 128


class ScoreJob(NamedTuple):
    run: ScoreRun
    slot: int  # Of the hidden state at its first position.


class PromptScores:
    """Those of one sequence, as far as they are scheduled."""

    def __init__(self, first: int, alternatives: int, temperature: float, endings: NDArray[np.int32] | None) -> None:
        self.next = first  # The position whose token is to be scored next.
        self.parts: list[tuple[ScoreRun, slice]] = []
        self._alternatives, self._temperature, self._endings = alternatives, temperature, endings
        # One cached position keeps its whole run alive, and the memory plan must cover that.
        self._longest_run = max(1, MAX_CACHED_ALTERNATIVES // (alternatives + 2))

    def schedule(self, table: BlockTable, prompt: list[int], budget: int, jobs: list[ScoreJob]) -> int:
        """Goes as far as `table` has hidden states. Adds to `jobs` what the cache lacks, and returns how much."""
        spent = 0
        while self.next < len(prompt) and table.has_output(before := self.next - 1):
            block, offset = table.blocks[before // BLOCK_SIZE], before % BLOCK_SIZE
            outputs = block.outputs >> offset
            stored = min((outputs ^ outputs + 1).bit_length() - 1, table.length - before)  # Its lowest run of ones.
            tokens = prompt[self.next : self.next + stored]
            if (run := self._cached(block, offset, tokens[0])) is not None:
                skipped = offset - run.offset
                count = common_length(run.token_ids[skipped:], tokens)
            elif spent == budget:
                break
            else:
                skipped, count = 0, min(len(tokens), budget - spent, self._longest_run)
                if block.scores:
                    count = next((at for at in range(1, count) if self._cached(block, offset + at, tokens[at])), count)
                run = ScoreRun(offset, tokens[:count], self._alternatives, self._temperature)
                jobs.append(ScoreJob(run, table.slot(before)))
                if self._alternatives <= MAX_CACHED_ALTERNATIVES:
                    block.scores |= dict.fromkeys(range(offset, offset + count), run)
                spent += count
            self.parts.append((run, slice(skipped, skipped + count)))
            self.next += count
            if self.next == len(prompt) and self._endings is not None:
                # A sum is reckoned from the likeliest token's odds. The cache does not keep it.
                run = ScoreRun(0, prompt[-1:], max(1, self._alternatives), self._temperature, self._endings)
                jobs.append(ScoreJob(run, table.slot(self.next - 2)))
                self.parts.append((run, slice(1)))
        return spent

    def read(self) -> Sequence[TokenLogprobs]:
        """Once their steps have been read. Raises SteeringFault."""
        parts: list[Scores] = []
        for run, own in self.parts:
            assert run.result is not None
            scores = run.result[own]
            if scores.faulty:
                raise SteeringFault("The model's logits for the prompt are not finite.")
            parts.append(scores.narrowed(self._alternatives) if run.alternatives > self._alternatives else scores)
        return Joined(parts)

    def _cached(self, block: Block, offset: int, token: int) -> ScoreRun | None:
        run = block.scores.get(offset)
        if run is None or run.temperature != self._temperature or run.alternatives < self._alternatives:
            return None
        return run if run.token_ids[offset - run.offset] == token else None


class ScoreSlice(NamedTuple):
    """Runs whose logits are made together, in one row for all the scores that follow one position."""

    runs: list[ScoreRun]
    slots: NDArray[np.int32]  # Of the hidden states.
    sources: NDArray[np.int32]  # For each score, its place among those.
    token_ids: NDArray[np.int32]
    alternatives: int
    temperature: float

    @classmethod
    def of(cls, jobs: list[ScoreJob]) -> "ScoreSlice":
        wanted: list[int] = []
        token_ids: list[int] = []
        for run, slot in jobs:
            wanted += range(slot, slot + len(run.token_ids))
            token_ids += run.token_ids
        slots, sources = np.unique(np.array(wanted, np.int32), return_inverse=True)
        runs = [run for run, _ in jobs]
        return cls(runs, slots, sources.astype(np.int32), np.array(token_ids, np.int32), *_settings(jobs[0]))

    @property
    def sets(self) -> list[tuple[int, NDArray[np.int32]]]:
        """What is to be summed, each with its row of the logits."""
        return [(self.sources.item(at), summed) for at, summed in self._summed()]

    def _summed(self) -> list[tuple[int, NDArray[np.int32]]]:
        starts = accumulate((len(run.token_ids) for run in self.runs), initial=0)
        return [(at, run.summed) for run, at in zip(self.runs, starts, strict=False) if run.summed is not None]

    def split(self, samples: Samples, sums: list[float]) -> list[tuple[ScoreRun, Scores]]:
        """Copies, since the cache may keep one run for long. `sums` are those of `sets`."""
        scores, ends = Scores.of(samples, self.alternatives), accumulate(len(run.token_ids) for run in self.runs)
        if sums:
            scores.set_relative([at for at, _ in self._summed()], sums)
        return [(run, scores[end - len(run.token_ids) : end].copy()) for run, end in zip(self.runs, ends, strict=True)]


def slices_of(jobs: list[ScoreJob], most_rows: int) -> list[ScoreSlice]:
    """`most_rows` is at least a block."""
    slices = []
    for _, alike in groupby(sorted(jobs, key=lambda job: (_settings(job), job.slot)), _settings):
        part: list[ScoreJob] = []
        rows = covered = 0
        for job in alike:
            end = job.slot + len(job.run.token_ids)
            if rows + (more := max(0, end - max(covered, job.slot))) > most_rows and part:
                slices.append(ScoreSlice.of(part))
                part, rows, covered, more = [], 0, 0, end - job.slot
            part.append(job)
            rows, covered = rows + more, max(covered, end)
        slices.append(ScoreSlice.of(part))
    return slices


def _settings(job: ScoreJob) -> tuple[int, float]:
    return job.run.alternatives, job.run.temperature
