"""The CPU kernels for other processors. Numba fixes its target when it is imported, so each takes a process."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="The other targets are compiled from x86-64.")
needs_avx2 = pytest.mark.skipif(not llvm.get_host_cpu_features().get("avx2"), reason="This processor has no AVX2.")

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
# Tiles have their layouts' names.
IN_FP32 = {"attend", "bidirectional", "convolve", "delta", "experts", "shrink"}
IN_FP32 |= {f"fp32_{name}" for name in ("bfloat16", "float16", "float32", "Q6_K", "IQ4_NL")}
BF16, INT16, IN_INT8 = "bf16_bfloat16", "int16_int16", {"int8_int8", "int8_Q6_K", "int8_IQ4_NL"}
OTHERS = {"embed", "take", "norm", "matmul", "multiply", "store"}


def run(arguments, settings):
    command, root = [sys.executable, "-m", *arguments], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


def assemblies(folder, features, mode):
    """Each kernel's assembly. The cache starts empty, since code that is loaded from it has no IR."""
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(folder / "cache")}
    run(["tests.ops.compile_kernels", folder, mode], settings)
    found = {path.stem: path.read_text() for path in folder.glob("*.s")}
    assert found.keys() == IN_FP32 | {BF16, INT16} | IN_INT8 | OTHERS
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "register", "bf16"),
    [(f"{AVX512},+sse4a,+avx512vnni,+avx512bf16", "zmm", "vdpbf16ps"), (f"{AVX2},+avxvnni", "ymm", "vfmadd")],
    ids=["Zen 4", "AVX-VNNI"],
)
def test_the_kernels_compile_to_a_processor_s_own_products(tmp_path, features, register, bf16):
    found = assemblies(tmp_path, features, "x86")
    products = dict.fromkeys(IN_FP32, "vfmadd") | dict.fromkeys(IN_INT8, "vpdpbusd") | {BF16: bf16, INT16: "vpdpwssd"}
    for name, product in products.items():
        assert re.search(f"{product}.*%{register}", found[name]), name


@pytest.mark.slow
@needs_avx2
def test_eight_lanes_are_right_on_avx2_and_compile_for_neon(tmp_path):
    for name, assembly in assemblies(tmp_path, AVX2, "neon").items():
        assert not re.search(r"\bbl\s+(fmaf|__extendhfsf2)", assembly), f"{name} calls a library for arithmetic"
        assert name not in IN_FP32 or re.search(r"fmla\s+v\d+\.4s", assembly), name


@pytest.mark.slow
def test_quantized_weights_are_right_in_sixteen_lanes(tmp_path):
    run(["tests.ops.sixteen_lanes"], {"NUMBA_CACHE_DIR": str(tmp_path)})


@needs_avx2
def test_narrow_products_are_right_on_avx2():
    run(["pytest", "tests/ops/test_narrow.py"], {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2})
