"""Runs a scheduled step on the device: forward pass, pooling, scores, draws. It reads sequences, and changes none."""

import time
from collections import deque
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueodds.engine.backend import Backend
from trueodds.engine.memory_plan import MemoryPlan
from trueodds.engine.models.pooler import Pooler
from trueodds.engine.models.protocol import Model
from trueodds.engine.models.tuned.adapters import AdapterSlots
from trueodds.engine.scheduling.prefix_cache import PLACEHOLDER
from trueodds.engine.scheduling.schedule import NO_DECODES, Chunk, Decodes, Draw, Drawn, Schedule, Scored
from trueodds.engine.scheduling.scores import ScoreSlice, slices_of
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.ops.batch import HostSpans, make_batch
from trueodds.ops.paging import BLOCK_SIZE, blocks_for
from trueodds.ops.protocol import Forward
from trueodds.ops.state import StateTable
from trueodds.ops.transfer import Download, upload
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.protocol import Draws, PendingSamples, Targets
from trueodds.sampling.results import Samples
from trueodds.sampling.sums import PendingSums, sum_sets
from trueodds.sampling.table import SamplingTable

_NO_LOGITS = torch.empty(0)
_NO_SAMPLES = Samples.of([], 0)


class _PendingDraws(NamedTuple):
    draws: list[Draw]  # They are the last of the samples.
    faults: dict[Sequence, SteeringFault]
    samples: PendingSamples

    def read(self) -> tuple[Samples, Drawn]:
        samples, count = self.samples(), len(self.draws)
        own = samples.take(range(len(samples.results) - count, len(samples.results)))
        return samples, [(draw, self.faults.get(draw.sequence, it)) for draw, it in zip(self.draws, own, strict=True)]


_NO_DRAWS = _PendingDraws([], {}, lambda: _NO_SAMPLES)


@dataclass
class Launch:
    """A step that the device has been given."""

    schedule: Schedule
    drawing: float  # The host's seconds on the draws, and on the new rows' settings.
    scores: deque[tuple[ScoreSlice, PendingSamples, PendingSums]] = field(default_factory=deque)
    logits: Tensor = _NO_LOGITS
    first_decode: int = 0  # From this row of the logits on come the decodes', and then the draws'.
    offsets: dict[Sequence, int] = field(default_factory=dict)  # From a draw's position to its row of the logits.
    drawn: _PendingDraws = _NO_DRAWS
    vectors: Download | None = None  # A row of fp32 for each of the schedule's pools.


class Runner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        plan: MemoryPlan,
        token_limit: int | None,
        adapters: AdapterSlots[Any, Any] | None = None,
        pooler: Pooler[Any, Any] | None = None,
    ) -> None:
        self._model, self._pooler = model, pooler
        self._device = backend.kernels.device
        self._score_rows = plan.score_rows
        # The last row belongs to no sequence: padded batches use it.
        self._state = StateTable(plan.max_num_seqs + 1, self._device)
        self._block_table = self._state.add_column(blocks_for(plan.max_model_len))
        windowed = plan.capacity.pages > 0
        self._page_table = self._state.add_column(blocks_for(plan.max_model_len)) if windowed else self._block_table
        self._table = SamplingTable(self._state, model.vocab_size, token_limit)
        self._sampler = backend.make_sampler(self._table)
        tables = self._block_table.device, self._page_table.device
        self._pools = model.allocate(plan.capacity, plan.max_num_batched_tokens, *tables)
        self._adapter_slots = self._state.add_column(1)
        self._adapted = adapters and adapters.capture(
            plan.max_num_batched_tokens, tables[0], self._adapter_slots.device
        )
        # Final hidden states lie beside the KV, by slot, so that logits at a cached position cost only the head.
        shape = (plan.capacity.blocks * BLOCK_SIZE, model.hidden_size)
        self._hidden = torch.empty(shape, dtype=backend.kernels.dtype, device=self._device)

    @torch.no_grad()
    def launch(self, schedule: Schedule) -> Launch:
        """As far as the logits. Call `draw` next, before another launch."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Triton launches on the thread's card, and a new thread has the first.
        started = time.perf_counter()
        self._write_state(schedule)
        launch = Launch(schedule, time.perf_counter() - started)
        if schedule.copies:
            self._copy_blocks(schedule.copies)
        if schedule.page_copies:
            self._pools.pages.copy_blocks(schedule.page_copies)
        if schedule.work.tokens:
            self._forward(schedule.decodes, schedule.chunks)
        if self._pooler and (pools := schedule.pools):
            vectors = self._pooler(self._hidden, [it.slots for it in pools], [it.sequence.pooled.start for it in pools])
            launch.vectors = Download(vectors.view(torch.int32))
        drawn = _after(schedule.decodes.slots, [it for draw in schedule.draws for it in draw.slots])
        slices = slices_of(schedule.scores, self._score_rows)
        for own in slices:
            # The draws share the last slice's pass over the head.
            launch.logits = self._logits(np.concatenate([own.slots, drawn]) if own is slices[-1] else own.slots)
            targets = Targets(own.sources, own.token_ids, own.alternatives, own.temperature)
            sums = sum_sets(launch.logits, own.sets, own.temperature)
            launch.scores.append((own, self._sampler.score(launch.logits, targets), sums))
        if len(drawn) and not slices:
            launch.logits = self._logits(drawn)
        launch.first_decode = launch.logits.shape[0] - len(drawn)
        first = launch.first_decode + len(schedule.decodes)
        rows = accumulate((len(draw.slots) for draw in schedule.draws), initial=first)
        launch.offsets = {draw.sequence: row - draw.position for draw, row in zip(schedule.draws, rows, strict=False)}
        return launch

    def draw(self, launch: Launch) -> None:
        """Once the sequences have the tokens of the step before. Those that ended with it need no draw."""
        started, schedule = time.perf_counter(), launch.schedule
        launch.drawn = self._draw(launch, schedule.decodes, [it for it in schedule.draws if not it.sequence.finished])
        launch.drawing += time.perf_counter() - started

    def collect(self, launch: Launch) -> tuple[Scored, Samples, Drawn]:
        """Waits for a step's results. The samples begin with those of its decodes."""
        scored: Scored = []
        while launch.scores:  # One at a time, since a slice may hold whole rows of logprobs.
            own, pending, sums = launch.scores.popleft()
            scored += own.split(pending(), sums())
        return scored, *launch.drawn.read()

    def draw_drafted(self, launch: Launch, draws: list[Draw]) -> Drawn:
        """At drafted positions, from the step's logits. It waits for them."""
        return self._draw(launch, NO_DECODES, draws).read()[1]

    def _write_state(self, schedule: Schedule) -> None:
        for row in schedule.vacated_rows:
            self._model.forget(row)
        for sequence in schedule.admitted:
            if self._adapted:
                adapter = sequence.request.adapter
                self._adapter_slots.write(sequence.row, 0, adapter.slot if adapter else 0)
            if sequence.generates:
                prompt, output = sequence.tokens[: sequence.prompt_len], sequence.tokens[sequence.prompt_len :]
                self._table.admit(sequence.row, sequence.params, sequence.noise_key, prompt, output)
        for column, changes in ((self._block_table, schedule.new_blocks), (self._page_table, schedule.new_pages)):
            if changes:
                rows, indices = np.array(list(changes)).T
                column.write(rows, indices, list(changes.values()))
        self._state.flush()

    def _copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        self._pools.blocks.copy_blocks(pairs)
        sources, targets = upload(self._device, *np.array(pairs, np.int32).T.copy())
        blocks = self._hidden.view(-1, BLOCK_SIZE * self._hidden.shape[1])
        blocks.index_put_((targets,), blocks.index_select(0, sources))

    def _forward(self, decodes: Decodes, chunks: list[Chunk]) -> None:
        forward: Forward = self._model.forward
        rows = _after(decodes.rows, [chunk.row for chunk in chunks])
        steady = len(decodes)
        if self._adapted and (adapters := self._adapter_slots.host[rows, 0]).any():
            # The kernels read an adapter once for neighbours that share it.
            first, then = (part.argsort(kind="stable") for part in np.split(adapters, [steady]))
            decodes, chunks = decodes[first], [chunks[at] for at in then]
            forward, rows = self._adapted, rows[np.concatenate([first, then + steady])]
        ones = np.ones(steady, np.int32)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        starts = _after(decodes.positions, [chunk.start for chunk in chunks])
        batch = make_batch(
            _after(PLACEHOLDER * ones, token_ids),
            HostSpans(rows, starts, _after(ones, [len(chunk.token_ids) for chunk in chunks])),
            _after(ones, [len(chunk.output_slots) for chunk in chunks]),
            self._block_table.device,
            [chunk.states for chunk in chunks if chunk.states],
            decodes.states,
            [chunk.after_outputs for chunk in chunks] if self._pooler else 0,
        )
        if any(chunk.token_types for chunk in chunks):
            types = [it for chunk in chunks for it in chunk.token_types or [0] * len(chunk.token_ids)]
            batch = replace(batch, token_types=upload(self._device, np.array(types, np.int32))[0])
        if decodes or PLACEHOLDER in token_ids:
            drawn = self._table.last_token.device.view(-1).index_select(0, batch.tokens.rows)
            torch.where(batch.token_ids == PLACEHOLDER, drawn, batch.token_ids, out=batch.token_ids)
        slots = _after(decodes.slots, [slot for chunk in chunks for slot in chunk.output_slots])
        self._hidden.index_put_((upload(self._device, slots)[0],), forward(batch))

    @torch.no_grad()
    def _draw(self, launch: Launch, decodes: Decodes, draws: list[Draw]) -> _PendingDraws:
        if not (decodes or draws):
            return _NO_DRAWS
        hooks, faults, steady = {}, {}, len(decodes)
        masks = {at: decodes.sequences[at].steering.steady_mask() for at in decodes.masked.nonzero()[0].tolist()}
        for at, (sequence, position, _, _) in enumerate(draws, steady):
            steering, prompt_len = sequence.steering, sequence.prompt_len
            try:
                if (mask := steering.mask(sequence.tokens, prompt_len, position - prompt_len)) is not None:
                    masks[at] = mask
                if steering.processors is not None:
                    hooks[at] = partial(steering.processors.run, tuple(sequence.tokens))
            except SteeringFault as fault:
                faults[sequence] = fault
        sources = np.arange(launch.first_decode, launch.first_decode + steady, dtype=np.int32)
        work = Draws(
            _after(decodes.rows, [draw.sequence.row for draw in draws]),
            _after(sources, [launch.offsets[draw.sequence] + draw.position for draw in draws]),
            _after(decodes.positions + 1, [draw.position for draw in draws]),
            masks,
            hooks,
        )
        return _PendingDraws(draws, faults, self._sampler.sample(launch.logits, work))

    def _logits(self, slots: NDArray[np.int32]) -> Tensor:
        return self._model.logits(self._hidden.index_select(0, upload(self._device, slots)[0]))


def _after(steady: NDArray[np.int32], others: list[int]) -> NDArray[np.int32]:
    """A column of the step: the steady rows' values, and then the others'."""
    if not len(steady):
        return np.array(others, np.int32)
    return np.concatenate([steady, np.array(others, np.int32)]) if others else steady
