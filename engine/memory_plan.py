"""The plan: how the engine's memory is divided, from the model and the machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trueodds.engine.backend import Backend
from trueodds.engine.cache_needs import CacheNeeds
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.weights import dtype_name
from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import StartupError
from trueodds.engine.host import free_memory
from trueodds.engine.models.loader import Footprint
from trueodds.engine.models.protocol import Capacity, Model, Sizes
from trueodds.engine.scheduling.prefix_cache import RESERVED_BLOCKS
from trueodds.engine.scheduling.scores import MAX_CACHED_ALTERNATIVES
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Kernels

MIB, GIB = 2**20, 2**30
TOO_MANY_ADAPTERS = "Too little memory for adapters: lower EngineConfig.max_loras or EngineConfig.max_lora_rank."
# On the host, for each cached token: ids and values of the alternatives, and the objects around them.
_SCORE_BYTES = 8 * MAX_CACHED_ALTERNATIVES + 512
# The prefix cache fills whatever it is given, so on a shared machine it gets no more than this unless asked.
_CPU_CACHE_BYTES = 4 * GIB
_WHOLE_INPUTS_TOKENS = 1024  # Whole inputs leave the end of a step empty, and such models are small.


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
    capacity: Capacity
    speculation: bool
    summary: tuple[tuple[str, str], ...]  # For people: titles, each with its line.
    host_bytes: int = 0  # What the cache and the steps will add to the host's memory, at most.
    longest_step: float = 1  # In ordinary steps. It is more where a long input cannot be cut into chunks.


def check_fit(config: EngineConfig, kernels: Kernels[Any, Any], context: int, footprint: Footprint) -> None:
    """Before the weights are loaded."""
    device, weight_bytes = kernels.device, footprint.weight_bytes
    free = _free_bytes(config, device)
    sizes = f"The weights need {size_text(weight_bytes)} and {_is_free(config, device, free)}"
    if weight_bytes > free:
        remedy = "a smaller model"
        if device.type != "cpu" and kernels.dtype == torch.float32:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
            remedy += f" or EngineConfig.dtype={'bfloat16' if native else 'float16, unless the model overflows it'}"
        elif (
            device.type == "cpu" and footprint.sizes and footprint.census.has_floats and not config.weight_quantization
        ):
            remedy += " or EngineConfig.quantization=int8"
        raise StartupError(f"{sizes}: try {remedy}.")
    if footprint.sizes is not None:
        _batch_limits(config, device, footprint.sizes, context)  # Its refusal has nothing to do with memory.
        try:
            _divide_memory(config, kernels, footprint.sizes, context, free - weight_bytes)
        except StartupError as error:
            raise StartupError(f"{error} {sizes} before they load.") from None


def make_plan(
    config: EngineConfig,
    backend: Backend,
    model: Model,
    context: int,
    weights: Sequence[tuple[str, str]],
    adapter_bytes: int,
) -> MemoryPlan:
    """Call it with the weights loaded and the adapters' room allocated, so that what is free is free for the cache."""
    kernels = backend.kernels
    on_cpu = kernels.device.type == "cpu"
    defaults, tokens, sequences = _batch_limits(config, kernels.device, model, context)
    free = _free_bytes(config, kernels.device)
    if on_cpu and (free := free - adapter_bytes) < 0:  # Their pages are not touched yet.
        raise StartupError(TOO_MANY_ADAPTERS)
    needs, capacity = _divide_memory(config, kernels, model, context, free)
    fits, sequences = needs.longest(capacity), min(sequences, needs.most_sequences(capacity))

    drafts = config.speculation and not config.pools
    speculation = drafts and on_cpu and model.kernels_only and model.paged and not backend.overlap
    card = "cpu" if on_cpu else torch.cuda.get_device_name(kernels.device)
    shortened = f" (the model has {context:,}; a larger KV cache would hold more)" if fits < context else ""
    summary = (
        ("Device", f"{card}: {backend.name}"),
        *backend.notes,
        ("Model path", model.description),
        *weights,
        *([("Adapters", _describe_adapters(config, adapter_bytes))] if config.enable_lora else []),
        *([("Arithmetic", backend.arithmetic)] if backend.arithmetic and model.kernels_only else []),
        ("Context", f"{min(context, fits):,} tokens{shortened}"),
        *_cache_lines(needs, capacity, kernels.kv_dtype),
        ("Batch", f"up to {sequences:,} sequences and {tokens:,} tokens a step"),
        ("Speculation", "n-gram lookup" if speculation else "off"),
        ("Same bits", _same_bits(model.kernels_only, kernels.batch_invariant, config.exact or on_cpu)),
    )
    host_bytes = capacity.blocks * BLOCK_SIZE * _SCORE_BYTES
    if on_cpu:
        cache_bytes = capacity.blocks * needs.block_bytes + (capacity.pages + capacity.states) * needs.slot_bytes
        host_bytes = cache_bytes + adapter_bytes + _working_bytes(config, kernels.device, model, context)
    length = min(context, fits)
    longest = max(1, length / defaults.batched_tokens) if model.cache_shape.one_step else 1
    return MemoryPlan(
        length, sequences, tokens, defaults.score_rows, capacity, speculation, summary, host_bytes, longest
    )


def describe_weights(checkpoint: Checkpoint, kernels: Kernels[Any, Any], footprint: Footprint) -> list[tuple[str, str]]:
    """The plan's lines about them."""
    census, size, tuned = footprint
    line = f"{census.parameters / 1e6:,.0f} M parameters, {census.describe(kernels)}, {size_text(size)}"
    lines = [("Weights", line if tuned else f"{line} or more")]  # torch may hold some wider.
    if checkpoint.is_gguf:
        lines.insert(0, ("File", checkpoint.path.name))
    if checkpoint.weights.meant_for_rounded_activations:
        lines.append(("Activations", "not rounded as the quantization_config has them: only its weights are used"))
    return lines


def _describe_adapters(config: EngineConfig, size: int) -> str:
    return f"up to {config.max_loras} of rank {config.max_lora_rank}, in at most {size_text(size)}"


def _batch_limits(config: EngineConfig, device: torch.device, model: Sizes, context: int) -> tuple[_Defaults, int, int]:
    """With a step's most tokens and sequences."""
    defaults = _CPU if device.type == "cpu" else _GPU
    least = context if model.cache_shape.one_step else 0
    usual = max(defaults.batched_tokens, _WHOLE_INPUTS_TOKENS if least else 0, least)
    tokens = config.max_num_batched_tokens or max(usual, config.max_num_seqs or 0)
    if tokens < least:
        raise StartupError(
            f"This model reads each input in one step, so EngineConfig.max_num_batched_tokens must be at least its "
            f"context of {context}. Raise it, or lower EngineConfig.max_model_len."
        )
    return defaults, tokens, config.max_num_seqs or min(defaults.sequences, tokens)


def _working_bytes(config: EngineConfig, device: torch.device, model: Sizes, context: int) -> int:
    """A step's logits and activations, generously."""
    defaults, tokens, sequences = _batch_limits(config, device, model, context)
    logits = 0 if config.pools else max(sequences, defaults.score_rows) * model.vocab_size
    return 4 * (defaults.words_per_logit * logits + 24 * tokens * model.hidden_size)


def _divide_memory(
    config: EngineConfig, kernels: Kernels[Any, Any], model: Sizes, context: int, free: int
) -> tuple[CacheNeeds, Capacity]:
    on_cpu = kernels.device.type == "cpu"
    _, tokens, sequences = _batch_limits(config, kernels.device, model, context)
    beside_kv = model.hidden_size * kernels.dtype.itemsize + _SCORE_BYTES * on_cpu
    needs = CacheNeeds(model.cache_shape, model.paged, beside_kv, context, tokens, sequences, config.max_num_seqs)
    working = _working_bytes(config, kernels.device, model, context)
    if model.cache_shape.one_step and working > free:
        raise StartupError(
            f"Too little memory: this model reads each input in one step, and a step of {tokens:,} tokens may need "
            f"{size_text(working)}. Lower EngineConfig.max_model_len."
        )
    if config.kv_cache_memory is not None:
        if (total := config.kv_cache_memory) > free:
            raise StartupError(
                f"EngineConfig.kv_cache_memory is {size_text(total)}, but {_is_free(config, kernels.device, free)}."
            )
    elif on_cpu:  # The rest is for requests, replies and whatever else runs on the machine.
        total = min(max(0, free - working) * 2 // 3, max(_CPU_CACHE_BYTES, needs.comfortable_bytes))
    else:
        total = max(0, free - working - GIB // 2)  # CUDA graphs and cuBLAS take their share later.
    capacity = needs.divide(total, whole_context=config.max_model_len is not None)
    if (fits := needs.longest(capacity)) < (config.max_model_len or min(context, BLOCK_SIZE)):
        setting = "kv_cache_memory" if on_cpu or config.kv_cache_memory else "gpu_memory_utilization"
        state_bytes = model.cache_shape.state_bytes
        states = f", with {capacity.states:,} recurrent states of {size_text(state_bytes)}" if state_bytes else ""
        raise StartupError(
            f"Too little memory: the KV cache holds {fits} tokens in {size_text(total)}, and a context of "
            f"{context} needs {size_text(needs.least_bytes)}{states}. Raise EngineConfig.{setting}, free some memory, "
            "or lower EngineConfig.max_model_len or EngineConfig.max_num_seqs."
        )
    return needs, capacity


def _cache_lines(needs: CacheNeeds, capacity: Capacity, kv_dtype: torch.dtype) -> Iterator[tuple[str, str]]:
    blocks, pages, states = capacity
    size = size_text(blocks * needs.block_bytes)
    yield "KV cache", f"{(blocks - RESERVED_BLOCKS) * BLOCK_SIZE:,} tokens in {size}, {dtype_name(kv_dtype)}"
    if pages:
        size = size_text(pages * needs.slot_bytes)
        yield (
            "Windows' KV",
            f"{pages * BLOCK_SIZE:,} tokens in {size}; a sequence holds its last {needs.shape.window:,}",
        )
    if states:
        users = "running sequences and the prefix cache" if needs.paged else "running sequences"
        yield (
            "Recurrent state",
            f"{states:,} of {size_text(needs.slot_bytes)} in {size_text(states * needs.slot_bytes)}, for {users}",
        )


def _free_bytes(config: EngineConfig, device: torch.device) -> int:
    if device.type == "cpu":
        return free_memory(config.cpu_memory)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return max(0, min(free, int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(device)))


def _is_free(config: EngineConfig, device: torch.device, free: int) -> str:
    limit = config.cpu_memory if device.type == "cpu" else None
    share = f" in this replica's {size_text(limit)} (EngineConfig.cpu_memory)" if limit else ""
    return f"{size_text(free)} of memory is free{share}"


def _same_bits(kernels_only: bool, invariant: bool, asked: bool) -> str:
    if not kernels_only:
        return "not promised on this model path"
    if invariant:
        return "promised"
    return "not promised with these kernels" if asked else "not promised without EngineConfig.exact"


def size_text(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.3g} MiB" if count < 100 * MIB else f"{count // MIB} MiB"
