"""The same bits on every processor. Record them anew only with a change that is meant to move them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from tests.engine.recorded import NAMES, digests

RECORDED = {
    "fp32": ("380134b4c0f3cdd3", "51de55b2be4f2b04"),
    "int8": ("1218bc630d1af3bf", "92b552bb36221027"),
    "int8-weights": ("537d1af1debab9fe", "4a216b1ce3c8e33d"),
    "Qwen3.5-35B-A3B, text": ("0cd7bbd5f3019dbb", "e448573ab7aa3d6d"),
    "gemma-4-26B-A4B": ("b670c71a6ea05f16", "05dfcd7efdce1eac"),
    "gpt-oss-20b": ("9cdfce2faaeff7ad", "2124aeba7498dbd2"),
    "LFM2-1.2B": ("9399b5bcae9ec61a", "696d1ba3bf7a3b6f"),
    "encoders": ("0fb15351dd13daa7", "f418cd9c24a73ab1"),
}
AS_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4",
}


@pytest.fixture(scope="module")
def native():
    return {name: digests(name) for name in NAMES}


def test_on_this_processor(native):
    assert {name: (own["reply"], own["scored"]) for name, own in native.items()} == RECORDED


@pytest.mark.slow
def test_of_encoders():
    """By themselves, for tests/ops/sixteen_lanes.py."""
    own = digests("encoders")
    assert (own["reply"], own["scored"]) == RECORDED["encoders"]


@pytest.mark.skipif(not llvm.get_host_cpu_features().get("avx2"), reason="This processor has no AVX2.")
def test_restricted_to_avx2_with_the_same_fingerprints(native):
    command, root = [sys.executable, "-m", "tests.engine.recorded"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | AS_AVX2, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads(done.stdout) == native
