"""Tests the CUDA path on the card, then times it. Run from a checkout, installed or not, as `make gpu-check`."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
# Run whole, but for the compilation tests, which need no card.
CUDA_TESTS = ["tests/gpu", "tests/ops/cuda", "tests/sampling/cuda"]
# These run on every back end; only Triton's turn is taken.
SHARED_TESTS = [
    "tests/ops/test_kernels.py",
    "tests/ops/test_adapters.py",
    "tests/ops/test_invariance.py",
    "tests/sampling/suite",
]
ON_A_CARD = "(gpu or cuda or triton) and not test_compilation"
# `make test-all` interprets all the others. One of each kind shows that this script can run them.
INTERPRETED = "(triton and (grouped or each_row_gets)) or test_graphs or test_launches or gpt2"
# A bare GPU machine may lack these. Hiding them makes every run prove that nothing here needs them.
HIDDEN = [
    "fastapi",
    "gguf",
    "hypothesis",
    "llguidance",
    "openai",
    "prometheus_client",
    "pydantic",
    "starlette",
    "uvicorn",
    "xxhash",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--interpret", action="store_true", help="run at toy sizes on the CPU, in Triton's interpreter")
    interpret = parser.parse_args().interpret
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.modules.update(dict.fromkeys(HIDDEN))  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        link_packages(Path(folder))
        return check(interpret)


def link_packages(folder: Path) -> None:
    """Makes the checkout importable as `trueodds`, ahead of any installed copy."""
    (folder / "trueodds").mkdir()
    for package in ("engine", "sampling", "ops"):
        (folder / "trueodds" / package).symlink_to(CHECKOUT / package)
    sys.path.insert(0, str(folder))


def check(interpret: bool) -> int:
    # Imported late: Triton and transformers read the environment as they load.
    import pytest
    import torch

    if not interpret and not torch.cuda.is_available():
        print("gpu-check FAILED: torch finds no CUDA card. `make gpu-check ARGS=--interpret` runs without one.")
        return 1
    import triton

    started, device = time.perf_counter(), torch.device("cpu" if interpret else "cuda:0")
    card = "Triton's interpreter" if interpret else torch.cuda.get_device_name(device)
    print(f"{card}, torch {torch.__version__}, triton {triton.__version__}", flush=True)
    paths = [str(CHECKOUT / path) for path in CUDA_TESTS + SHARED_TESTS]
    options = ["-k", INTERPRETED if interpret else ON_A_CARD, "-q", "-ra", "--tb=short", "-o", "addopts="]
    failures = [] if pytest.main([*paths, *options]) == pytest.ExitCode.OK else ["tests failed"]

    # Timed even after a failure, since a card may not be at hand again soon.
    from benchmarks import gpu_engine, gpu_sampler

    timings = gpu_sampler.measure(device)
    print(f"\n{gpu_sampler.describe(timings)}", flush=True)
    print(f"\n{gpu_engine.describe(gpu_engine.measure(device))}\n")
    if interpret:
        print("These are the interpreter's times at toy sizes. They say nothing about a card.")
    else:
        for target, met in gpu_sampler.targets(timings[-1]):
            print(f"{'Met' if met else 'MISSED'} (the targets are for an H100): {target}")
            if not met and "H100" in card:
                failures.append(target)
    print(
        f"gpu-check {'FAILED' if failures else 'passed'} in {time.perf_counter() - started:.0f} s",
        *failures,
        sep="\n  ",
    )
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
