"""What trainers send to change the weights. The names are vLLM's and prime-rl's."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trueodds.engine import InvalidRequest
from trueodds.engine.async_engine import PauseMode
from trueodds.server.wire.base import WireModel

Folder = Annotated[str, Field(min_length=1, max_length=4096)]
NO_NCCL = "Weights come as files here, not over NCCL: save them, and send weight_dir to /update_weights; or train LoRA."


class UnloadAdapterRequest(WireModel):
    ignored = frozenset({"lora_int_id"})

    lora_name: str
    """What requests give as their `model`."""


class LoadAdapterRequest(UnloadAdapterRequest):
    unsupported: ClassVar = {"is_3d_lora_weight": (False,)}

    lora_path: Folder
    """A folder that PEFT saved, inside `--weights-dir`. A relative path starts there."""
    load_inplace: bool = False
    """Replace an adapter of the same name. Open requests keep the old one."""


class UpdateWeightsRequest(WireModel):
    weight_dir: Folder
    """A folder of safetensors, inside `--weights-dir`. A relative path starts there."""

    @model_validator(mode="before")
    @classmethod
    def _not_over_nccl(cls, body: Any) -> Any:
        if isinstance(body, dict) and body.get("update_info") is not None:
            raise InvalidRequest(NO_NCCL, "update_info", "unsupported_parameter")
        return body


class PauseQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    mode: PauseMode = "abort"
    """Whether open requests fail, run to their ends, or freeze."""
    wait_for_inflight_requests: bool = False
    """An older way to say `mode=wait`."""
    clear_cache: bool = True
    """Empty the prefix cache. New weights always do."""
