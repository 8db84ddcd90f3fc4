"""Launches the sampler's kernels: two a step, and one more if some draw has a hook."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueodds.ops.transfer import Download, upload
from trueodds.sampling.bitmask import mask_words
from trueodds.sampling.cuda.finish import finish
from trueodds.sampling.cuda.layout import MAX_VOCAB_SIZE, NONE, TILE
from trueodds.sampling.cuda.survey import SUMMARY_WORDS, survey
from trueodds.sampling.cuda.views import write_views
from trueodds.sampling.cuda.workload import Workload, workload_of_draws, workload_of_scores
from trueodds.sampling.protocol import Draws, Hook, PendingSamples, Targets
from trueodds.sampling.table import SamplingTable

# Every kernel must get the same bits for a token, and the compiler would fuse a multiply and an add in only some.
_OVER_TILES = {"num_warps": 4, "enable_fp_fusion": False}
_OVER_JOBS = {"num_warps": 8, "enable_fp_fusion": False}


class CudaSampler:
    def __init__(self, table: SamplingTable) -> None:
        if table.vocab_size > MAX_VOCAB_SIZE:
            raise ValueError(f"The CUDA sampler takes up to {MAX_VOCAB_SIZE} token ids, not {table.vocab_size}.")
        self.table = table

    def sample(self, logits: Tensor, draws: Draws) -> PendingSamples:
        return self._run(logits, workload_of_draws(self.table, draws), list(draws.hooks.values()))

    def score(self, logits: Tensor, targets: Targets) -> PendingSamples:
        return self._run(logits, workload_of_scores(targets), [])

    def _run(self, logits: Tensor, work: Workload, hooks: Sequence[Hook]) -> PendingSamples:
        table, width, logits = self.table, self.table.vocab_size, logits.contiguous()
        groups, tiles = mask_words(width), -(-width // TILE)
        arrays = [work.views.view(np.int32), work.jobs.view(np.int32), work.extras]
        if hooks:
            arrays.append(_views_for_hooks(work).view(np.int32))
        views, jobs, extras, *hook_views = upload(logits.device, *arrays)

        # What a step lacks is never read. Another tensor of its type stands in, and the same binary serves.
        steered, hook_faults, made = logits, jobs, table.adjustments
        adjustments = (table.settings,) * 3 if made is None else (made.marks, made.bias, made.counts)
        shared = (extras, *(column.device for column in (table.settings, *adjustments)), width, table.token_limit)
        if hooks:
            steered = logits.new_empty(len(hooks), width)
            write_views[len(hooks), tiles](logits, steered, *hook_views, *shared, **_OVER_TILES)
            hook_faults = torch.stack([hook(steered[slot]) for slot, hook in enumerate(hooks)])

        summaries = logits.new_empty(len(work.views), SUMMARY_WORDS.value)
        group_keys = logits.new_empty(len(work.views), groups, dtype=torch.int64)
        surveyed = (logits, steered, views, *shared, summaries, group_keys)
        survey[len(work.views), tiles](*surveyed, **_OVER_TILES)

        scratch = group_keys.new_empty(work.owned_views, width + groups)
        results = jobs.new_empty(work.result_words)
        finish[(len(work.jobs),)](*surveyed, jobs, hook_faults, scratch, table.last_token.device, results, **_OVER_JOBS)
        download = Download(results)
        return lambda: work.read(download.wait())


def _views_for_hooks(work: Workload) -> NDArray[np.void]:
    """The hooked draws' views as far as stage 4, in the hooks' order."""
    views: NDArray[np.void] = work.views[work.views["hook"] != NONE.value]
    views = views[views["hook"].argsort()]
    views["hook"], views["divisor"] = NONE.value, 1
    return views
