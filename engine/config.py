"""How to run a model."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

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
    seed: int | None = None  # Requests without a seed get theirs from this, in their order of arrival.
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

    @property
    def mistake(self) -> str | None:
        """The first thing that is wrong with it whatever the model, as an error says it."""
        kinds = {
            "task": Task,
            "device": Device,
            "dtype": DType,
            "quantization": Quantization,
            "arithmetic": Arithmetic,
            "kv_cache_dtype": KVCacheDType,
        }
        for name, choices in kinds.items():
            if (value := getattr(self, name)) not in (*get_args(choices), getattr(EngineConfig, name)):
                return f"EngineConfig.{name} must be one of {', '.join(get_args(choices))}, got {value!r}."
        counts = "threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_loras", "max_lora_rank"
        for name in (*counts, "kv_cache_memory", "cpu_memory"):
            if (value := getattr(self, name)) is not None and value < 1:
                return f"EngineConfig.{name} must be at least 1, got {value}."
        if not 0 < self.gpu_memory_utilization <= 1:
            return f"EngineConfig.gpu_memory_utilization must be in (0, 1], got {self.gpu_memory_utilization}."
        if (self.max_num_seqs or 0) > (self.max_num_batched_tokens or float("inf")):
            rule = "EngineConfig.max_num_batched_tokens must be at least EngineConfig.max_num_seqs"
            return f"{rule}: each sequence takes one a step."
        return None

    def chosen(self, **ordinary: tuple[str | None, ...]) -> str | None:
        """The first of these settings whose value is not among its `ordinary` ones, as an error names it."""
        unusual = (name for name, values in ordinary.items() if getattr(self, name) not in values)
        return next((f"EngineConfig.{name}={getattr(self, name)}" for name in unusual), None)
