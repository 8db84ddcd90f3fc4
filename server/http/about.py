"""/version and /server_info, with the settings under the names that trainers know from vLLM."""

import platform
from importlib.metadata import version
from typing import Literal

from fastapi import FastAPI

from trueodds.ops.paging import BLOCK_SIZE
from trueodds.server.encoding import Json
from trueodds.server.pipeline.pipeline import Pipeline

# TRL takes `version` for vLLM's, and asks for no sampling mask below 0.28.
_PROTOCOL_LEVEL = "0.30.0"


def add_about(app: FastAPI, pipeline: Pipeline) -> None:
    engine, config, own = pipeline.engine.engine, pipeline.config, version("trueodds")
    versions = {"version": f"{_PROTOCOL_LEVEL}+trueodds.{own}" if config.return_sampling_mask else own}
    versions["python"] = platform.python_version()
    # These decide the bits of a reply, beside the model and the processor.
    versions |= {package: version(package) for package in ("torch", "numba", "transformers")}
    adapters = {"max_loras": engine.config.max_loras, "max_lora_rank": engine.config.max_lora_rank}
    settings = {
        "model_config": {
            "model": config.served_model_name,
            "dtype": str(engine.dtype),
            "max_model_len": engine.plan.max_model_len,
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.return_sampling_mask,
        },
        "lora_config": adapters if engine.config.enable_lora else None,
        "cache_config": cache_config(pipeline),
        "scheduler_config": {name: getattr(engine.plan, name) for name in ("max_num_seqs", "max_num_batched_tokens")},
        "parallel_config": {"data_parallel_size": config.replicas, "tensor_parallel_size": 1},
    }

    @app.get("/version", tags=["Operation"], summary="The versions of trueodds and of what it computes with")
    async def show_version() -> dict[str, str]:
        return versions

    @app.get("/server_info", tags=["Training"], summary="The settings that a trainer checks")
    async def server_info(config_format: Literal["json", "text"] = "json") -> Json:
        shown = settings if config_format == "json" else str(settings)
        return {"vllm_config": shown, "weight_version": engine.weight_version.number}


def cache_config(pipeline: Pipeline) -> dict[str, object]:
    engine = pipeline.engine.engine
    return {
        "block_size": BLOCK_SIZE,
        "num_gpu_blocks": (blocks := engine.stats().blocks_total),  # vLLM's name on any device.
        "kv_cache_size_tokens": blocks * BLOCK_SIZE,
        "cache_dtype": engine.config.kv_cache_dtype,
        "enable_prefix_caching": engine.shares_prefixes,
        "gpu_memory_utilization": engine.config.gpu_memory_utilization,
    }
