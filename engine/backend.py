"""Chooses the kernels and the sampler, once, at start-up."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trueodds.engine.config import EngineConfig
from trueodds.engine.errors import StartupError
from trueodds.ops.protocol import Kernels
from trueodds.ops.reference import ReferenceKernels
from trueodds.sampling.protocol import Sampler
from trueodds.sampling.reference import ReferenceSampler
from trueodds.sampling.table import SamplingTable

logger = logging.getLogger("trueodds.engine")


@dataclass(frozen=True)
class Backend:
    kernels: Kernels[Any, Any]
    make_sampler: Callable[[SamplingTable], Sampler]
    overlap: bool = False  # Whether a step is launched before the one before it is read.
    name: str = "custom kernels"


def choose_backend(config: EngineConfig, weight_dtype: torch.dtype, threads: int) -> Backend:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise StartupError("EngineConfig.device=cuda was given, but torch finds no CUDA device.")
    if config.device == "cpu" or not torch.cuda.is_available():
        return _cpu_backend(threads)
    if config.quantization is not None:
        remedy = "add EngineConfig.device=cpu, or drop it"
        raise StartupError(f"EngineConfig.quantization={config.quantization} runs on the CPU only: {remedy}.")
    return cuda_backend(config, torch.device("cuda", torch.cuda.current_device()), weight_dtype)


def _cpu_backend(threads: int) -> Backend:
    # Imported here, so that a start pays for only one of Numba and Triton.
    from trueodds.ops.cpu.kernels import CpuKernels
    from trueodds.sampling.cpu.sampler import CpuSampler

    kernels = CpuKernels(threads)
    name = f"CPU kernels, {threads} thread{'s' * (threads > 1)}"
    return Backend(kernels, lambda table: CpuSampler(table, kernels.workers), name=name)


def cuda_backend(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    """Triton's kernels if they pass the self-check on `device`, and the torch reference there if not."""
    try:
        from trueodds.engine.selfcheck import check_backend
        from trueodds.ops.cuda.cache import check_cached_kernels
        from trueodds.ops.cuda.kernels import CudaKernels
        from trueodds.sampling.cuda.sampler import CudaSampler
    except ImportError as missing:
        failures = [str(missing)]
    else:
        check_cached_kernels()
        kernels = CudaKernels(device, dtype, exact=config.exact, enforce_eager=config.enforce_eager)
        if not (failures := check_backend(kernels, CudaSampler)):
            return Backend(kernels, CudaSampler, overlap=True, name="Triton kernels")
    logger.error(
        "THE CUDA KERNELS FAILED THEIR SELF-CHECK. Serving with the torch reference, which is much slower and does "
        "not keep the same bits. Please report this:\n  %s",
        "\n  ".join(failures),
    )
    return Backend(ReferenceKernels(device, dtype), ReferenceSampler, name="torch reference (the self-check FAILED)")
