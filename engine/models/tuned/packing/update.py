"""New weights for a tuned decoder, checked whole and then written over the old, so that recorded passes stay valid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.weights import Weights
from trueodds.engine.models.tuned.decoder import Decoder
from trueodds.engine.models.tuned.linear import Linear
from trueodds.engine.models.tuned.packing.packer import Packer
from trueodds.engine.models.tuned.packing.shelf import Inspection, Refill
from trueodds.ops.protocol import Pool, Weight


@dataclass(frozen=True)
class Refiller(Generic[Weight, Pool]):
    packer: Packer[Weight, Pool]  # That made the decoder.
    decoder: Decoder[Weight, Pool]
    threads: int

    def inspect(self, checkpoint: Checkpoint) -> None:
        """Reads all its weights and changes nothing, so any thread may. Raises Unsupported."""
        self.packer.check_config(checkpoint)
        inspected = self.packer.again(checkpoint.weights, Inspection, threads=1)
        if inspected.head is not self.decoder.head:
            raise Unsupported("its head is tied to its embedding, and the served one is not")
        for _, new in self._small_tensors(inspected):
            if not new.isfinite().all():
                raise Unsupported("one of its norms or other small tensors holds NaN or infinity")

    def refill(self, weights: Weights) -> None:
        """Between steps, for weights that passed `inspect`."""
        for old, new in self._small_tensors(self.packer.again(weights, Refill, self.threads)):
            old.copy_(new)

    def _small_tensors(self, other: Decoder[Weight, Pool]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each beside its new values. The two decoders share their matrices and their rotary tables."""
        for old, new in zip(self.decoder.leaves(), other.leaves(), strict=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                if old is not new:
                    yield old, new
            elif not isinstance(old, Linear) and old != new:
                raise Unsupported(f"it has {new} for a constant, such as a layer_scalar, that is served as {old}")
