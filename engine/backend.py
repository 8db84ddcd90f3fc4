"""Chooses the kernels and the sampler, once, at start-up."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from trueodds.engine.card import Card, UnusableCard, card_expected, check_running, open_card
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.weights import dtype_name
from trueodds.engine.config import Arithmetic, EngineConfig
from trueodds.engine.errors import StartupError
from trueodds.engine.models.tuned.architecture import read_architecture
from trueodds.ops.protocol import Kernels
from trueodds.ops.quantized import Coding, WeightFormat
from trueodds.ops.quantizers import held_as
from trueodds.ops.reference import ReferenceKernels
from trueodds.sampling.protocol import Sampler
from trueodds.sampling.reference import ReferenceSampler
from trueodds.sampling.table import SamplingTable

logger = logging.getLogger("trueodds.engine")

_NARROWER: dict[Arithmetic, tuple[Arithmetic, ...]] = {"fp32": ("bf16", "int8"), "bf16": ("int8",), "int8": ()}
_ON_THE_REFERENCE = "Serving with the torch reference, which is much slower and does not keep the same bits."
_MOST_CHECKED_RANK = 1024  # One that cannot be had is refused later, in words that say so.
_UNSTATED_VOCABULARY = 32_000


@dataclass(frozen=True)
class Backend:
    kernels: Kernels[Any, Any]
    make_sampler: Callable[[SamplingTable], Sampler]
    overlap: bool = False  # Whether a step is launched before the one before it is read.
    name: str = "custom kernels"
    arithmetic: str = ""  # For people: what multiplies, if there is a choice.
    portable_numbers: str = ""  # What its products multiply, if every processor gives them the same bits.
    notes: tuple[tuple[str, str], ...] = ()  # For the plan: titles, each with a line on what would surprise.


def choose_backend(config: EngineConfig, checkpoint: Checkpoint, weight_dtype: torch.dtype, threads: int) -> Backend:
    on_cpu = partial(_cpu_backend, config, weight_dtype, threads, checkpoint.weights.coding)
    if config.device == "cpu" or (config.device == "auto" and not card_expected()):
        return on_cpu()
    try:
        card = open_card()
    except UnusableCard as error:
        if config.device == "cuda":
            raise StartupError(f"EngineConfig.device=cuda was given, but no card can be used. {error}") from error
        logger.error("THIS MACHINE'S CARD CANNOT BE USED, so the model runs on the CPU. %s", error)
        return replace(on_cpu(), notes=(("Card", f"NOT USED (EngineConfig.device=cpu silences this). {error}"),))
    dtype, line = card.choose_dtype(config.dtype, weight_dtype, checkpoint.text_config.model_type)
    own_kv = ("auto", dtype_name(dtype))
    if setting := config.chosen(quantization=(None,), arithmetic=(None,), kv_cache_dtype=own_kv):
        raise StartupError(f"{setting} runs on the CPU only: add EngineConfig.device=cpu, or drop it.")
    return replace(card_backend(config, checkpoint, card, dtype), notes=(("Dtype", line),) if line else ())


def _cpu_backend(config: EngineConfig, weight_dtype: torch.dtype, threads: int, coding: Coding | None) -> Backend:
    # Imported here, so that a start pays for only one of Numba and Triton.
    from trueodds.ops.cpu.kernels import CpuKernels
    from trueodds.ops.cpu.products import Product
    from trueodds.ops.cpu.routines import choose_layout
    from trueodds.sampling.cpu.sampler import CpuSampler

    def product_for(stored: WeightFormat, arithmetic: Arithmetic) -> Product:
        quantization = replace(config, arithmetic=arithmetic).weight_quantization
        return choose_layout(held_as(stored, quantization, None), arithmetic).product

    asked = config.arithmetic or "fp32"
    kernels = CpuKernels(threads, asked, torch.float16 if config.float16_kv else torch.float32)
    # A quantized checkpoint may hold some matrices as floats.
    product, of_floats = product_for(coding or weight_dtype, asked), product_for(weight_dtype, asked)
    line = str(product)
    if product.numbers != asked:
        line += f": the fastest here that are at least as exact as {asked}"
    if of_floats is not product:
        line += f", and {of_floats.numbers} ones for matrices that are not quantized"
    faster = [it for it in _NARROWER[asked] if product_for(coding or weight_dtype, it).fast]
    if faster:
        line += f". Faster on this processor, and less exact: EngineConfig.arithmetic={' or '.join(faster)}"
    return Backend(
        kernels,
        lambda table: CpuSampler(table, kernels.workers),
        name=f"CPU kernels, {threads} thread{'s' * (threads > 1)}",
        arithmetic=line,
        portable_numbers=of_floats.numbers if of_floats.numbers != "bf16" else "",
    )


def card_backend(config: EngineConfig, checkpoint: Checkpoint, card: Card, dtype: torch.dtype) -> Backend:
    """Triton's kernels if they pass the self-check on `card`, and the torch reference there if not."""
    reference = partial(Backend, ReferenceKernels(card.device, dtype), ReferenceSampler)
    if not card.takes_triton:
        logger.warning("Triton's kernels do not run on %s. %s", card, _ON_THE_REFERENCE)
        return reference(name=f"torch reference (Triton's kernels do not run on {card})")
    try:
        backend = _triton_backend(config, card.device, dtype)
        if not (failures := _self_check(backend, config, checkpoint)):
            return backend
    except ImportError as missing:
        failures = [str(missing)]
    except torch.OutOfMemoryError as error:
        raise StartupError("Too little memory on the card for even one layer of this model.") from error
    logger.error(
        "THE CUDA KERNELS FAILED THEIR SELF-CHECK. %s Please report this:\n  %s",
        _ON_THE_REFERENCE,
        "\n  ".join(failures),
    )
    try:
        check_running(card)
    except UnusableCard as error:
        raise StartupError(
            f"A kernel failed its self-check and stopped CUDA ({failures[0]}). EngineConfig.device=cpu still serves."
        ) from error
    return reference(name="torch reference (the self-check FAILED)")


def _triton_backend(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    import triton

    from trueodds.ops.cuda.cache import check_cached_kernels
    from trueodds.ops.cuda.kernels import CudaKernels
    from trueodds.sampling.cuda.sampler import CudaSampler

    check_cached_kernels()
    kernels = CudaKernels(device, dtype, exact=config.exact, enforce_eager=config.enforce_eager)
    # The name enters the fingerprint, and another compiler may give other bits.
    return Backend(kernels, CudaSampler, overlap=True, name=f"Triton {triton.__version__} kernels")


def _self_check(backend: Backend, config: EngineConfig, checkpoint: Checkpoint) -> list[str]:
    from trueodds.engine.selfcheck.kernels import check_kernels
    from trueodds.engine.selfcheck.sampler import check_sampler

    try:
        architecture = read_architecture(checkpoint.config)
    except Exception:  # The loader reads it again, and explains whatever is wrong.
        architecture = None
    lora_rank = min(config.max_lora_rank, _MOST_CHECKED_RANK) * config.enable_lora
    vocab_size = getattr(checkpoint.text_config, "vocab_size", None) or _UNSTATED_VOCABULARY
    failures = check_kernels(backend.kernels, architecture, lora_rank)
    gc.collect()  # A decoder and its graphs refer to each other, and the model needs their memory.
    return failures + check_sampler(backend.make_sampler, backend.kernels.device, vocab_size)
