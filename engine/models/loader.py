"""Chooses the fastest path that serves a checkpoint correctly."""

import torch

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported, explained
from trueodds.engine.models.protocol import Model
from trueodds.engine.models.tuned.packing import pack_decoder
from trueodds.ops.protocol import Kernels, Pool, Weight


def load_model(
    checkpoint: Checkpoint, kernels: Kernels[Weight, Pool], *, weight_dtype: torch.dtype, max_model_len: int
) -> Model:
    """Given the checkpoint's own `weight_dtype`, a wider matrix in it stays wide. Raises StartupError."""
    with explained(f"Cannot serve {checkpoint.name}"):
        if max_model_len > (limit := checkpoint.default_positions):
            reason = f"its rope changes past {limit:,} positions; a --max-model-len up to that avoids this"
        else:
            try:
                return pack_decoder(checkpoint, kernels, weight_dtype, max_model_len)
            except Unsupported as error:
                reason = str(error)
        # Imported here: transformers' modeling code takes seconds to load, and the tuned path needs none of it.
        from trueodds.engine.models.transformers.fallback import load_through_transformers

        return load_through_transformers(checkpoint, kernels, weight_dtype, max_model_len, reason)
