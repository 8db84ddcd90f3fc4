"""How to run a model."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

Arithmetic = Literal["fp32", "bf16", "int8"]
DType = Literal["auto", "bfloat16", "float16", "float32"]
Device = Literal["auto", "cpu", "cuda"]
KVCacheDType = Literal["auto", "float16", "float32"]
Quantization = Literal["int8", "int4"]
Task = Literal["auto", "generate", "embed", "classify"]


@dataclass(frozen=True)
class EngineConfig:
    """A field left at None is sized from the model and the machine."""

    model: str  # A hub name, a folder, a GGUF file, or REPO:TAG for one on the hub.
    _: KW_ONLY
    task: Task = "auto"  # As the checkpoint says.
    revision: str | None = None
    tokenizer: str | None = None  # A hub name or a folder, in place of the model's own.
    trust_remote_code: bool = False
    device: Device = "auto"
    dtype: DType = "auto"
    quantization: Quantization | None = None
    arithmetic: Arithmetic | None = None  # Of the CPU's matrix products. None is fp32.
    kv_cache_dtype: KVCacheDType = "auto"  # On the CPU, float16 with narrow arithmetic and otherwise float32.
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
    enable_lora: bool = False
    max_loras: int = 6  # As many as TRL's asynchronous trainers keep loaded.
    max_lora_rank: int = 16

    @property
    def pools(self) -> bool:
        return self.task in ("embed", "classify")

    @property
    def weight_quantization(self) -> Quantization | None:
        return self.quantization or ("int8" if self.arithmetic == "int8" else None)

    @property
    def float16_kv(self) -> bool:
        if self.kv_cache_dtype == "auto":
            return self.arithmetic in ("bf16", "int8")
        return self.kv_cache_dtype == "float16"

    def chosen(self, **ordinary: tuple[str | None, ...]) -> str | None:
        """The first of these settings whose value is not among its `ordinary` ones, as an error names it."""
        unusual = (name for name, values in ordinary.items() if getattr(self, name) not in values)
        return next((f"EngineConfig.{name}={getattr(self, name)}" for name in unusual), None)
