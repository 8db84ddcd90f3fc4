"""`trueodds serve` on a stand-in for a card: a step takes a fixed time, and the host is free meanwhile.

The scheduler, the runner and the host's half of the CUDA sampler are the real ones.
"""

import sys
import time
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.busy_device import STEP_SECONDS
from trueodds.engine import Engine
from trueodds.engine.backend import Backend
from trueodds.ops.batch import Batch
from trueodds.ops.protocol import Forward
from trueodds.ops.reference import ReferenceKernels
from trueodds.sampling.cuda import layout
from trueodds.sampling.cuda.workload import Workload, workload_of_draws, workload_of_scores
from trueodds.sampling.protocol import Draws, PendingSamples, Targets
from trueodds.sampling.table import SamplingTable
from trueodds.server import loading
from trueodds.server.cli import main
from trueodds.server.config import ServerConfig
from trueodds.server.flags import ServeFlags

# About what a decode step makes on a card. Each lets go of the GIL, and must win it back.
TORCH_CALLS = 80
FIRST_WORD = 256


class Card:
    def __init__(self, counts: NDArray[np.int64]) -> None:
        """It adds its steps to `counts[0]`, and its draws to `counts[1]`."""
        self.counts, self.free_at = counts, 0.0
        self._scrap = torch.zeros(1)

    def forward(self, batch: Batch) -> Tensor:
        self.call_torch(TORCH_CALLS // 2)
        self.free_at = max(self.free_at, time.perf_counter()) + STEP_SECONDS
        self.counts[0] += 1
        return self._scrap

    def call_torch(self, times: int) -> None:
        for _ in range(times):
            self._scrap.zero_()


class Kernels(ReferenceKernels):
    def __init__(self, device: torch.device, *, card: Card) -> None:
        super().__init__(device)
        self.card = card

    def capture(self, forward: Forward, max_tokens: int, block_table: Tensor) -> Forward:
        return self.card.forward

    def logits(self, x: Tensor, weight: Any, *, soft_cap: float | None = None) -> Tensor:
        return x


class Sampler:
    def __init__(self, card: Card, table: SamplingTable) -> None:
        self._card, self._table = card, table

    def sample(self, logits: Tensor, draws: Draws) -> PendingSamples:
        self._card.counts[1] += len(draws.rows)
        tokens = FIRST_WORD + (31 * draws.rows + draws.positions) % (self._table.vocab_size - FIRST_WORD)
        return self._run(workload_of_draws(self._table, draws), tokens)

    def score(self, logits: Tensor, targets: Targets) -> PendingSamples:
        return self._run(workload_of_scores(targets), targets.token_ids)

    def _run(self, work: Workload, tokens: NDArray[np.int32]) -> PendingSamples:
        self._card.call_torch(TORCH_CALLS // 2)
        words, size = np.zeros(work.result_words, np.int32), len(tokens) * layout.RESULT_WORDS.value
        results, entries = words[:size].reshape(len(tokens), -1), words[size:].view(layout.ENTRY)
        results[:, layout.TOKEN.value], results[:, layout.LISTED.value] = tokens, work.jobs["width"]
        entries["id"], entries["reported"] = FIRST_WORD + np.arange(len(entries)) % FIRST_WORD, -1 / 3
        done_at = self._card.free_at

        def wait() -> Any:
            time.sleep(max(0, done_at - time.perf_counter()))
            return work.read(words)

        return wait


def _load_engine(counts_file: str, flags: ServeFlags, config: ServerConfig, registry: object) -> Engine:
    card = Card(np.memmap(counts_file, np.int64, "r+"))
    backend = Backend(Kernels(torch.device("cpu"), card=card), partial(Sampler, card), overlap=True, name="stand-in")
    return Engine(flags.engine_config(), backend=backend)


def _load_engine_apart(counts_file: str, flags: ServeFlags, config: ServerConfig) -> Engine:
    with patch.object(loading, "_load_engine", partial(_load_engine, counts_file)):
        return loading.load_engine_apart(flags, config)


def serve() -> None:
    """The first argument is the file for the card's counts, and the others are the command's."""
    counts_file = sys.argv.pop(1)
    here, apart = partial(_load_engine, counts_file), partial(_load_engine_apart, counts_file)
    with patch.multiple(loading, _load_engine=here, load_engine_apart=apart):
        main()
