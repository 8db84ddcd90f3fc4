"""Runs a scheduled step on the device: forward pass, scores, draws. It reads sequences, and changes none."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueodds.engine.backend import Backend
from trueodds.engine.memory_plan import MemoryPlan
from trueodds.engine.models.protocol import Model
from trueodds.engine.models.tuned.adapters import AdapterSlots
from trueodds.engine.scheduling.prefix_cache import PLACEHOLDER, Score
from trueodds.engine.scheduling.schedule import Chunk, Draw, Drawn, Schedule, Scored
from trueodds.engine.scheduling.sequence import Sequence
from trueodds.ops.batch import Span, make_batch
from trueodds.ops.paging import BLOCK_SIZE, blocks_for
from trueodds.ops.protocol import Forward
from trueodds.ops.state import StateTable
from trueodds.ops.transfer import upload
from trueodds.sampling.errors import SteeringFault
from trueodds.sampling.protocol import Draws, PendingSamples, Targets
from trueodds.sampling.table import SamplingTable

PendingDraws = Callable[[], Drawn]  # Waits for the device.
_NO_LOGITS = torch.empty(0)


@dataclass(frozen=True)
class Launch:
    """A step that the device has been given."""

    schedule: Schedule
    scores: list[tuple[list[Score], PendingSamples]]
    drawn: PendingDraws
    draw: Callable[[list[Draw]], PendingDraws]  # Draws at drafted positions, from this step's logits.
    drawing: float  # The host's seconds on the draws, and on the new rows' settings.


class Runner:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        plan: MemoryPlan,
        token_limit: int | None,
        adapters: AdapterSlots[Any, Any] | None = None,
    ) -> None:
        self._model = model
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
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # Triton launches on the thread's card, and a new thread has the first.
        started = time.perf_counter()
        self._write_state(schedule)
        settled = time.perf_counter()
        if schedule.copies:
            self._copy_blocks(schedule.copies)
        if schedule.page_copies:
            self._pools.pages.copy_blocks(schedule.page_copies)
        if schedule.chunks:
            self._forward(schedule.chunks)
        slices, scores, logits = list(self._slices(schedule.scores)), [], _NO_LOGITS
        drawn = [slot for draw in schedule.draws for slot in draw.slots]
        for at, (slots, own, targets) in enumerate(slices, start=1):
            # The draws share the last slice's pass over the head.
            logits = self._logits(slots + drawn if at == len(slices) else slots)
            scores.append((own, self._sampler.score(logits, targets)))
        if drawn and not slices:
            logits = self._logits(drawn)
        first_rows = accumulate((len(draw.slots) for draw in schedule.draws), initial=logits.shape[0] - len(drawn))
        offsets = {draw.sequence: row - draw.position for draw, row in zip(schedule.draws, first_rows, strict=False)}
        draw = partial(self._draw, logits, offsets)
        computed = time.perf_counter()
        pending = draw(schedule.draws)
        return Launch(schedule, scores, pending, draw, settled - started + time.perf_counter() - computed)

    def collect(self, launch: Launch) -> tuple[Scored, Drawn]:
        """Waits for a step's results."""
        scored = [pair for scores, pending in launch.scores for pair in zip(scores, pending(), strict=True)]
        return scored, launch.drawn()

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
        for chunk in schedule.chunks:
            if chunk.new_blocks:
                at = np.arange(len(chunk.new_blocks)) + chunk.first_new_block
                self._block_table.write(chunk.row, at, chunk.new_blocks)
            if pages := chunk.placement.new_pages:
                self._page_table.write(chunk.row, list(pages), list(pages.values()))
        self._state.flush()

    def _copy_blocks(self, pairs: list[tuple[int, int]]) -> None:
        self._pools.blocks.copy_blocks(pairs)
        sources, targets = upload(self._device, *np.array(pairs, np.int32).T.copy())
        blocks = self._hidden.view(-1, BLOCK_SIZE * self._hidden.shape[1])
        blocks.index_put_((targets,), blocks.index_select(0, sources))

    def _forward(self, chunks: list[Chunk]) -> None:
        forward: Forward = self._model.forward
        if self._adapted and (adapters := self._adapter_slots.host[[chunk.row for chunk in chunks], 0]).any():
            # The kernels read an adapter once for neighbours that share it.
            forward, chunks = self._adapted, [chunks[at] for at in adapters.argsort(kind="stable")]
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        spans = [Span(chunk.row, chunk.start, len(chunk.token_ids)) for chunk in chunks]
        outputs, states = [len(chunk.output_slots) for chunk in chunks], [chunk.placement.states for chunk in chunks]
        batch = make_batch(token_ids, spans, outputs, self._block_table.device, [it for it in states if it])
        if PLACEHOLDER in token_ids:
            drawn = self._table.last_token.device.view(-1).index_select(0, batch.tokens.rows)
            torch.where(batch.token_ids == PLACEHOLDER, drawn, batch.token_ids, out=batch.token_ids)
        slots = self._indices([slot for chunk in chunks for slot in chunk.output_slots])
        self._hidden.index_put_((slots,), forward(batch))

    def _slices(self, jobs: list[tuple[int, Score]]) -> Iterator[tuple[list[int], list[Score], Targets]]:
        """The slots whose logits are made together, one row for all the scores that follow one position."""
        groups: dict[tuple[int, float], dict[int, list[Score]]] = defaultdict(lambda: defaultdict(list))
        for slot, score in jobs:
            groups[score.alternatives, score.temperature][slot].append(score)
        for (alternatives, temperature), by_slot in groups.items():
            for part in np.array_split(list(by_slot), -(-len(by_slot) // self._score_rows)):
                slots = part.tolist()
                scores = [score for slot in slots for score in by_slot[slot]]
                sources = np.repeat(np.arange(len(slots), dtype=np.int32), [len(by_slot[slot]) for slot in slots])
                token_ids = np.array([score.token_id for score in scores], np.int32)
                yield slots, scores, Targets(sources, token_ids, alternatives, temperature)

    def _draw(self, logits: Tensor, offsets: dict[Sequence, int], draws: list[Draw]) -> PendingDraws:
        """A sequence's logits for a position are in the row `offsets[sequence] + position`."""
        if not draws:
            return list
        masks, hooks, faults = {}, {}, {}
        for at, (sequence, position, _, _) in enumerate(draws):
            steering, prompt_len = sequence.steering, sequence.prompt_len
            try:
                if (mask := steering.mask(sequence.tokens, prompt_len, position - prompt_len)) is not None:
                    masks[at] = mask
                if steering.processors is not None:
                    hooks[at] = partial(steering.processors.run, tuple(sequence.tokens))
            except SteeringFault as fault:
                faults[at] = fault
        triples = [(sequence.row, offsets[sequence] + position, position) for sequence, position, _, _ in draws]
        rows, sources, positions = np.array(triples, np.int32).T.copy()
        pending = self._sampler.sample(logits, Draws(rows, sources, positions, masks, hooks))
        return lambda: [(draws[at], faults.get(at, sample)) for at, sample in enumerate(pending())]

    def _logits(self, slots: list[int]) -> Tensor:
        return self._model.logits(self._hidden.index_select(0, self._indices(slots)))

    def _indices(self, values: list[int]) -> Tensor:
        return upload(self._device, np.array(values, np.int32))[0]
