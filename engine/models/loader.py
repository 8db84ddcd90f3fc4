"""Chooses the fastest path that serves a checkpoint correctly."""

import torch

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported, explained
from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import StartupError
from trueodds.engine.models.protocol import Model
from trueodds.engine.models.tuned.packing import Packer
from trueodds.ops.protocol import Kernels, Pool, Weight


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels[Weight, Pool],
    dtype: torch.dtype,
    config: EngineConfig,
    max_model_len: int,
) -> Model:
    """If `dtype` is the checkpoint's own, a wider matrix in it stays wide. Raises StartupError."""
    with explained(f"Cannot serve {checkpoint.name}"):
        if max_model_len > (limit := checkpoint.default_positions):
            reason = f"its rope changes past {limit:,} positions; keep EngineConfig.max_model_len within that"
        else:
            try:
                return Packer(checkpoint, kernels, dtype, config.weight_quantization, max_model_len).decoder()
            except Unsupported as error:
                reason = str(error)
        exact_kv = ("auto", str(kernels.dtype).removeprefix("torch."))
        if setting := config.chosen(quantization=(None,), arithmetic=(None, "fp32"), kv_cache_dtype=exact_kv):
            raise StartupError(f"{setting} needs the tuned model path: {reason}")
        # Imported here: transformers' modeling code takes seconds to load, and the tuned path needs none of it.
        from trueodds.engine.models.transformers.fallback import load_through_transformers

        return load_through_transformers(checkpoint, kernels, dtype, max_model_len, reason)
