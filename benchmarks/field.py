"""Who runs in a race: trueodds in each arithmetic, and each installed peer at each width of weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import contenders
from benchmarks.contenders import LLAMA_CPP, OPENVINO, VLLM, Contender
from trueodds.ops.cpu.target import FEATURES
from trueodds.ops.protocol import Arithmetic


@dataclass(frozen=True)
class Entry:
    name: str
    bits: int  # Of a weight.
    start: Callable[[], AbstractContextManager[Contender]]
    arithmetic: Arithmetic | None = None  # None for a peer.


def our_entries(model: str) -> list[Entry]:
    def entry(name: str, bits: int, arithmetic: Arithmetic) -> Entry:
        flags = "--no-speculation", "--kv-cache-memory", "2GiB", "--arithmetic", arithmetic
        return Entry(name, bits, partial(contenders.trueodds, *flags, model=model), arithmetic)

    return [entry("trueodds", 16, "fp32"), entry("trueodds bf16", 16, "bf16"), entry("trueodds int8", 8, "int8")]


def peer_entries(model: str, every_setting: bool, mixture: bool = False) -> list[Entry]:
    """Without `every_setting`, 16-bit weights run only in the type that suits the processor.

    A `mixture` runs on llama.cpp alone, which then decodes greedily, so that it meets the experts that trueodds would.
    """
    llama_cpp = partial(contenders.llama_cpp, greedy=mixture)
    native = bool(FEATURES & {"avx512bf16", "bf16"})
    # Its environment, its name, its weights' bits, whether it suits the processor, and how it starts.
    settings: list[tuple[Path, str, int, bool, Callable[[str], AbstractContextManager[Contender]]]] = [
        (LLAMA_CPP, "llama.cpp BF16", 16, native, partial(llama_cpp, "BF16")),
        (LLAMA_CPP, "llama.cpp F16", 16, not native, partial(llama_cpp, "F16")),
        (LLAMA_CPP, "llama.cpp Q8_0", 8, True, partial(llama_cpp, "Q8_0")),
        (OPENVINO, "OpenVINO fp16", 16, True, partial(contenders.openvino, "fp16")),
        (OPENVINO, "OpenVINO int8", 8, True, partial(contenders.openvino, "int8")),
        (VLLM, "vLLM bf16", 16, native, partial(contenders.vllm, "bfloat16")),
        (VLLM, "vLLM fp32", 16, not native, partial(contenders.vllm, "float32")),
    ]
    return [
        Entry(name, bits, partial(start, model))
        for environment, name, bits, suits, start in settings
        if (environment / "installed").exists()
        and (suits or every_setting)
        and (environment == LLAMA_CPP or not mixture)
    ]
