"""The plan: how the engine's memory is divided, from the model and the machine."""

from dataclasses import dataclass
from typing import get_args

import torch

from trueodds.engine.backend import Backend
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.config import Arithmetic, Device, DType, EngineConfig, KVCacheDType, Quantization
from trueodds.engine.errors import StartupError
from trueodds.engine.host import free_memory
from trueodds.engine.models.protocol import Model
from trueodds.engine.scheduling.prefix_cache import RESERVED_BLOCKS
from trueodds.engine.scheduling.scheduler import MAX_CACHED_ALTERNATIVES
from trueodds.ops.paging import BLOCK_SIZE, blocks_for

MIB, GIB = 2**20, 2**30
# The padding block, and one for the longest sequence to fork into.
_SPARE_BLOCKS = RESERVED_BLOCKS + 1
# On the host, for each cached token: ids and values of the alternatives, and the objects around them.
_SCORE_BYTES = 8 * MAX_CACHED_ALTERNATIVES + 512
# The prefix cache fills whatever it is given, so on a shared machine it gets no more than this unless asked.
_CPU_CACHE_BYTES = 4 * GIB


@dataclass(frozen=True)
class _Defaults:
    sequences: int
    batched_tokens: int
    score_rows: int
    # Logits, the sampler's copy, biases and counts. A GPU adds the last step's logits, capped ones, and int64 keys.
    words_per_logit: int


_CPU = _Defaults(sequences=256, batched_tokens=512, score_rows=96, words_per_logit=4)
_GPU = _Defaults(sequences=256, batched_tokens=8192, score_rows=256, words_per_logit=8)


@dataclass(frozen=True)
class MemoryPlan:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    score_rows: int  # Rows of logits held at once while a prompt is scored.
    blocks: int
    speculation: bool
    summary: tuple[tuple[str, str], ...]  # For people: titles, each with its line.


def check_config(config: EngineConfig) -> None:
    kinds = {
        "device": Device,
        "dtype": DType,
        "quantization": Quantization,
        "arithmetic": Arithmetic,
        "kv_cache_dtype": KVCacheDType,
    }
    for name, choices in kinds.items():
        if (value := getattr(config, name)) not in (*get_args(choices), getattr(EngineConfig, name)):
            raise StartupError(f"EngineConfig.{name} must be one of {', '.join(get_args(choices))}, got {value!r}.")
    for name in ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory", "cpu_memory"):
        if (value := getattr(config, name)) is not None and value < 1:
            raise StartupError(f"EngineConfig.{name} must be at least 1, got {value}.")
    if not 0 < config.gpu_memory_utilization <= 1:
        raise StartupError(
            f"EngineConfig.gpu_memory_utilization must be in (0, 1], got {config.gpu_memory_utilization}."
        )
    if (config.max_num_seqs or 0) > (config.max_num_batched_tokens or float("inf")):
        rule = "EngineConfig.max_num_batched_tokens must be at least EngineConfig.max_num_seqs"
        raise StartupError(f"{rule}: each sequence takes one a step.")


def context_length(config: EngineConfig, checkpoint: Checkpoint) -> int:
    max_positions = checkpoint.max_positions
    if (config.max_model_len or 0) > max_positions:
        raise StartupError(
            f"EngineConfig.max_model_len={config.max_model_len} is beyond the model's {max_positions} positions."
        )
    return config.max_model_len or checkpoint.default_positions


def check_weights_fit(config: EngineConfig, device: torch.device, weight_bytes: int) -> None:
    if weight_bytes > (free := _free_bytes(config, device)):
        remedy = "a smaller model" + (" or EngineConfig.quantization=int8" if device.type == "cpu" else "")
        room = _is_free(config, device, free)
        raise StartupError(f"The weights need {_size(weight_bytes)} and {room}: try {remedy}.")


def make_plan(config: EngineConfig, backend: Backend, model: Model, context: int, weights: str) -> MemoryPlan:
    """Call it with the weights loaded, so that what is free is free for the cache."""
    kernels = backend.kernels
    on_cpu = kernels.device.type == "cpu"
    defaults = _CPU if on_cpu else _GPU
    tokens = config.max_num_batched_tokens or max(defaults.batched_tokens, config.max_num_seqs or 0)
    sequences = config.max_num_seqs or min(defaults.sequences, tokens)

    token_bytes = model.kv_bytes_per_token + model.hidden_size * kernels.dtype.itemsize + _SCORE_BYTES * on_cpu
    block_bytes = token_bytes * BLOCK_SIZE
    logits = max(sequences, defaults.score_rows) * model.vocab_size
    working = 4 * (defaults.words_per_logit * logits + 24 * tokens * model.hidden_size)  # Activations, generously.
    wanted = (blocks_for(context) + _SPARE_BLOCKS) * block_bytes
    blocks = _cache_bytes(config, kernels.device, working, wanted) // block_bytes
    fits = max(0, blocks - _SPARE_BLOCKS) * BLOCK_SIZE
    if fits < (config.max_model_len or min(context, BLOCK_SIZE)):
        setting = (
            "EngineConfig.kv_cache_memory"
            if on_cpu or config.kv_cache_memory
            else "EngineConfig.gpu_memory_utilization"
        )
        raise StartupError(
            f"Too little memory: the KV cache holds {fits} tokens, and a context of {context} needs {_size(wanted)}. "
            f"Raise {setting}, free some memory, or lower EngineConfig.max_model_len or EngineConfig.max_num_seqs."
        )

    speculation = config.speculation and on_cpu and model.kernels_only and model.paged and not backend.overlap
    card = "cpu" if on_cpu else torch.cuda.get_device_name(kernels.device)
    shortened = f" (the model has {context:,}; a larger KV cache would hold more)" if fits < context else ""
    summary = (
        ("Device", f"{card}: {backend.name}"),
        ("Model path", model.description),
        ("Weights", weights if model.kernels_only else f"{weights} or more"),  # torch may hold some wider.
        *([("Arithmetic", backend.arithmetic)] if backend.arithmetic and model.kernels_only else []),
        ("Context", f"{min(context, fits):,} tokens{shortened}"),
        ("KV cache", f"{blocks * BLOCK_SIZE:,} tokens in {_size(blocks * block_bytes)}, {_name(kernels.kv_dtype)}"),
        ("Batch", f"up to {sequences:,} sequences and {tokens:,} tokens a step"),
        ("Speculation", "n-gram lookup" if speculation else "off"),
        ("Same bits", _same_bits(model.kernels_only, kernels.batch_invariant, config.exact or on_cpu)),
    )
    return MemoryPlan(min(context, fits), sequences, tokens, defaults.score_rows, blocks, speculation, summary)


def describe_weights(parameters: int, format: torch.dtype, size: int) -> str:
    return f"{parameters / 1e6:,.0f} M parameters, {_name(format)}, {_size(size)}"


def _cache_bytes(config: EngineConfig, device: torch.device, working: int, one_context: int) -> int:
    free = _free_bytes(config, device)
    if config.kv_cache_memory is not None:
        if config.kv_cache_memory > free:
            room = _is_free(config, device, free)
            raise StartupError(f"EngineConfig.kv_cache_memory is {_size(config.kv_cache_memory)}, but {room}.")
        return config.kv_cache_memory
    if device.type == "cpu":
        # The rest is for requests, replies and whatever else runs on the machine.
        return min(max(0, free - working) * 2 // 3, max(_CPU_CACHE_BYTES, one_context))
    return max(0, free - working - GIB // 2)  # CUDA graphs and cuBLAS take their share later.


def _free_bytes(config: EngineConfig, device: torch.device) -> int:
    if device.type == "cpu":
        return free_memory(config.cpu_memory)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0, min(free, int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)))


def _is_free(config: EngineConfig, device: torch.device, free: int) -> str:
    limit = config.cpu_memory if device.type == "cpu" else None
    share = f" in this replica's {_size(limit)} (EngineConfig.cpu_memory)" if limit else ""
    return f"{_size(free)} of memory is free{share}"


def _same_bits(kernels_only: bool, invariant: bool, asked: bool) -> str:
    if not kernels_only:
        return "not promised on this model path"
    if invariant:
        return "promised"
    return "not promised with these kernels" if asked else "not promised without EngineConfig.exact"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _size(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.3g} MiB" if count < 100 * MIB else f"{count // MIB} MiB"
