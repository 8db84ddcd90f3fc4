"""Chooses the fastest path that serves a checkpoint correctly."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported, explained
from trueodds.engine.checkpoint.settings import rope_switch
from trueodds.engine.checkpoint.weights import dtype_name
from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import StartupError
from trueodds.engine.host import usable_cores
from trueodds.engine.models.census import Census, take_census
from trueodds.engine.models.protocol import Model, Sizes
from trueodds.engine.models.tuned.packing.packer import Packer
from trueodds.engine.models.tuned.packing.update import Refiller
from trueodds.ops.protocol import Kernels, Pool, Weight


class Footprint(NamedTuple):
    """What is known of a model's memory before it loads."""

    census: Census
    weight_bytes: int
    sizes: Sizes | None  # On the tuned path.


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels[Weight, Pool],
    dtype: torch.dtype,
    config: EngineConfig,
    max_model_len: int,
    vet: Callable[[Footprint], None],
) -> tuple[Model, Footprint, Refiller[Weight, Pool] | None]:
    """If `dtype` is the checkpoint's own, a wider matrix in it stays wide. Raises StartupError, as `vet` may.

    Only a model that generates on the tuned path has a refiller.
    """

    def vetted(census: Census, table_bytes: int, sizes: Sizes | None) -> Footprint:
        vet(footprint := Footprint(census, census.packed_bytes(kernels) + table_bytes, sizes))
        return footprint

    dtype = cast(torch.dtype, kernels.held_format(dtype))  # A card without bf16 holds such weights in another type.
    with explained(f"Cannot serve {checkpoint.name}"):
        if max_model_len > (limit := rope_switch(checkpoint.text_config) or max_model_len):
            reason = f"its rope changes past {limit:,} positions; keep EngineConfig.max_model_len within that"
        else:
            try:
                packer = Packer(checkpoint, kernels, dtype, config.weight_quantization, max_model_len)
                if config.quantization and not packer.census.has_floats:
                    raise StartupError(
                        f"{checkpoint.name} is quantized already, and is never rounded again: "
                        "drop EngineConfig.quantization."
                    )
                footprint = vetted(packer.census, packer.rotary_bytes, packer)
                decoder = packer.decoder()
                refiller = None if checkpoint.pooling else Refiller(packer, decoder, config.threads or usable_cores())
                return decoder, footprint, refiller
            except Unsupported as error:
                reason = str(error)
        if checkpoint.is_gguf:  # Only the tuned path reads these.
            raise StartupError(f"Cannot serve {checkpoint.path}: {reason}.")
        exact_kv = ("auto", dtype_name(kernels.dtype))
        if setting := config.chosen(quantization=(None,), arithmetic=(None, "fp32"), kv_cache_dtype=exact_kv):
            raise StartupError(f"{setting} needs the tuned model path: {reason}")
        if config.enable_lora:
            raise StartupError(f"EngineConfig.enable_lora needs the tuned model path: {reason}")
        footprint = vetted(take_census([(it, dtype)] for it in checkpoint.weights.tensors.values()), 0, None)
        # Imported here: transformers' modeling code takes seconds to load, and the tuned path needs none of it.
        from trueodds.engine.models.transformers.fallback import load_through_transformers

        left = checkpoint.weights.undecoded
        with explained(f"Cannot serve {checkpoint.name}" + f": {left}, and transformers fails on it" * bool(left)):
            model = load_through_transformers(checkpoint, kernels, dtype, max_model_len, reason, config.cpu_memory)
        return model, footprint, None
