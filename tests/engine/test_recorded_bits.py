"""The same bits on every processor. Record them anew only with a change that is meant to move them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from tests.engine.recorded import SETTINGS, digests

RECORDED = {
    "fp32": ("380134b4c0f3cdd3", "51de55b2be4f2b04"),
    "int8": ("1218bc630d1af3bf", "92b552bb36221027"),
    "int8-weights": ("67c15fd76a0f66d1", "5f6b5cdb6f58c5df"),
}
AS_AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4",
}


@pytest.fixture(scope="module")
def native():
    return {setting: digests(setting) for setting in SETTINGS}


def test_on_this_processor(native):
    assert {setting: (own["reply"], own["scored"]) for setting, own in native.items()} == RECORDED


@pytest.mark.skipif(not llvm.get_host_cpu_features().get("avx2"), reason="This processor has no AVX2.")
def test_restricted_to_avx2_with_the_same_fingerprints(native):
    command, root = [sys.executable, "-m", "tests.engine.recorded"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=os.environ | AS_AVX2, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads(done.stdout) == native
