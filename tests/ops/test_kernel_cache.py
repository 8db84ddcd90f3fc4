"""A damaged file among the compiled kernels costs a compilation, and nothing else."""

import os
import subprocess
import sys

import pytest

DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: data.replace(b"\x7fELF", b"\0\0\0\0"),
}
# Each prints its result, and whether that came from the cache.
NUMBA = """
from trueodds.ops.cpu.jit import jit

@jit
def square(x):
    return x * x

print(square(7), square(1.5), sum(square.stats.cache_hits.values()) == 2)
"""
TRITON = """
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from trueodds.ops.cuda.cache import check_cached_kernels

@triton.jit
def clear(out):
    tl.store(out, 0)

check_cached_kernels()
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
hits = []
kernel = triton.compile(triton.compiler.ASTSource(clear, {"out": "*i32"}), GPUTarget("cuda", 80, 32))
print(kernel.asm["cubin"][1:4].decode(), *hits)
"""


@pytest.mark.parametrize(("script", "result"), [(NUMBA, "49 2.25"), (TRITON, "ELF")], ids=["numba", "triton"])
@pytest.mark.slow
def test_a_damaged_kernel_is_compiled_again(tmp_path, script, result):
    cache = tmp_path / "cache"
    (tmp_path / "kernel.py").write_text(script)
    variables = {"NUMBA_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache), "TRITON_INTERPRET": "0"}

    def start():
        command = [sys.executable, "-c", "import kernel"]
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, text=True).strip()

    assert start() == f"{result} False"
    for name, damage in DAMAGE.items():
        for file in [*cache.rglob("*.nb?"), *cache.rglob("*.cubin")]:
            file.write_bytes(damage(file.read_bytes()))
        assert start() == f"{result} False", name
    assert start() == f"{result} True"
