"""The start-up check: two short sequences, packed and in chunks, must give the logits of the model's eager forward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.weights import dtype_name
from trueodds.engine.models.transformers.network import Network
from trueodds.ops.batch import Batch, Span, make_batch
from trueodds.ops.paging import blocks_for

# The two sequences' chunks, step by step. Most are short, since state that is lost or shared shows at their edges.
_STEPS = ((9, 5), (1, 2), (4, 1), (1, 1), (3, 1))
# The logits' RMS error as a share of their spread: above a deep model's rounding, and far below lost state.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class Probe:
    def __init__(self, network: Network, longest: int) -> None:
        """Records the expected logits, so the network must still have its eager attention."""
        self._network = network
        generator = torch.Generator().manual_seed(0)
        lengths = [min(sum(chunks), longest) for chunks in zip(*_STEPS, strict=True)]
        low, high = network.vocab_size // 8, network.vocab_size // 2 + 1  # Special tokens lie at either end.
        sequences = [torch.randint(low, high, (length,), generator=generator) for length in lengths]
        self._ids = [ids.tolist() for ids in sequences]
        self._expected = [network.own_logits(ids.to(network.device)) for ids in sequences]
        if not all(logits.isfinite().all() for logits in self._expected):
            raise Unsupported(f"its logits are not finite in {dtype_name(network.dtype)}")
        self.length = lengths[0]
        self.blocks = len(lengths) * blocks_for(self.length)
        self._block_table = torch.arange(self.blocks, dtype=torch.int32, device=network.device).view(len(lengths), -1)

    def batch(self, *spans: Span) -> Batch:
        ids = [token for row, start, length in spans for token in self._ids[row][start : start + length]]
        return make_batch(ids, spans, [span.length for span in spans], self._block_table)

    def check(self, forward: Callable[[Batch], Tensor], failure: str) -> None:
        """Raises Unsupported(failure) unless `forward` agrees. It uses rows 0 and 1."""
        spans: list[Span] = []
        hidden: list[Tensor] = []
        done = [0] * len(self._ids)
        for chunks in _STEPS:
            sizes = [min(chunk, len(ids) - start) for chunk, ids, start in zip(chunks, self._ids, done, strict=True)]
            if step := [Span(row, done[row], size) for row, size in enumerate(sizes) if size]:
                hidden.append(forward(self.batch(*step)))
                spans += step
            done = [start + size for start, size in zip(done, sizes, strict=True)]
        self.compare(torch.cat(hidden), spans, failure)

    def compare(self, hidden: Tensor, spans: Sequence[Span], failure: str) -> None:
        expected = torch.cat([self._expected[row][start : start + length] for row, start, length in spans])
        error = (self._network.logits(hidden) - expected).square().mean().sqrt()
        if not error <= _TOLERANCE[self._network.dtype] * expected.std(-1).mean():  # NaN fails too.
            raise Unsupported(failure)
