"""How to run a model."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

DType = Literal["auto", "bfloat16", "float16", "float32"]
Device = Literal["auto", "cpu", "cuda"]
Quantization = Literal["int8"]


@dataclass(frozen=True)
class EngineConfig:
    """A field left at None is sized from the model and the machine."""

    model: str  # A hub name or a folder.
    _: KW_ONLY
    revision: str | None = None
    trust_remote_code: bool = False
    device: Device = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    threads: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory: int | None = None  # Bytes.
    cpu_memory: int | None = None  # Bytes for this process in all, where it shares the machine.
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    exact: bool = False
    speculation: bool = True  # On the CPU's tuned path.
