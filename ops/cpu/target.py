"""What the processor that Numba compiles for offers. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES can name another."""

import platform

import torch
from numba.core import config
from numba.core.codegen import get_host_cpu_features


def _features() -> frozenset[str]:
    listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    names = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    if config.CPU_FEATURES is None and "neon" in names:  # On ARM, LLVM does not look for these two.
        found = torch.cpu.get_capabilities()
        names |= {name for name, key in (("dotprod", "dot"), ("bf16", "bf16")) if found.get(key)}
    return frozenset(names)


FEATURES = _features()  # By LLVM's names.
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_AMD = "sse4a" in FEATURES
IS_SKYLAKE = "avx512f" in FEATURES and "avx512vbmi" not in FEATURES  # Or Cascade Lake, which has the same core.

# NEON's 32 registers of 4 lanes work in pairs, as AVX2's 16 of 8, so the two share their tiles.
LANES, REGISTERS = (16, 32) if "avx512f" in FEATURES else (8, 16)
# A sum along a row runs in this many lanes on every processor, so that its bits do not depend on the vector's width.
SUM_LANES = 16

CACHE_LINE = 64
