"""A LoRA adapter, from the folder that PEFT saves. Whatever would make PEFT compute something else is refused."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported, explained
from trueodds.engine.checkpoint.hub import find_adapter
from trueodds.engine.checkpoint.live_files import LiveFiles
from trueodds.engine.checkpoint.settings import read_object
from trueodds.engine.checkpoint.weights import FLOATS, inner_name, is_for_text
from trueodds.ops.protocol import LowRank

LORA_FILES = ("adapter_config.json", "adapter_model.safetensors")
# The file is read whole. This leaves room for an image encoder's adapter, or for a table to be refused by name.
_SPARE_BYTES = 2**30
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_HONOURED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
# They describe the adapter, or its training, or choose modules, which its tensors' names show anyway.
_INERT = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
}
# Any other field must be unset. PiSSA, OLoRA, LoftQ and their like initialize by changing the base weights.
_PLAIN_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Lora(NamedTuple):
    changes: Mapping[str, LowRank]  # By module, as in layers.0.self_attn.q_proj, and with the scaling applied.
    digest: str


class Room(NamedTuple):
    """What a model takes."""

    shapes: Mapping[str, tuple[int, int]]  # The outputs and inputs of each module that can be changed.
    unused: frozenset[str]  # Modules that have no effect.
    max_rank: int
    dtype: torch.dtype


def read_lora(path: str | Path, within: Path | None, room: Room) -> Lora:
    """Unless it must lie `within` a folder, `path` may be a hub name. Raises StartupError."""
    from xxhash import xxh3_128  # As in `files_digest`.

    files, digest = LiveFiles(within), xxh3_128()
    with explained(f"Cannot use the adapter {path}"):
        folder = files.folder(path if within else find_adapter(str(path), LORA_FILES))
        files.admit(paths := [folder / name for name in LORA_FILES])
        if missing := [file.name for file in paths if not file.is_file()]:
            raise Unsupported(f"it has no {missing[0]}. Save it with PEFT's save_pretrained, as safetensors")
        changes = _changes(_checked(read_object(paths[0])), _read_tensors(paths[1], room), room)
    files.check_unchanged()
    for name in sorted(changes):
        digest.update(name.encode())
        for factor in changes[name]:
            digest.update(factor.numpy().data)
    return Lora(changes, digest.hexdigest())


def _read_tensors(file: Path, room: Room) -> dict[str, Tensor]:
    if (size := file.stat().st_size) > _SPARE_BYTES + 4 * room.max_rank * sum(map(sum, room.shapes.values())):
        raise Unsupported(
            f"its {size:,} bytes are far more than rank {room.max_rank} takes (EngineConfig.max_lora_rank)"
        )
    with explained(f"{file} is truncated or damaged"):
        return load_file(file, backend="pread")


def _changes(config: Mapping[str, Any], tensors: Mapping[str, Tensor], room: Room) -> dict[str, LowRank]:
    changes = {}
    for module, (a, b) in _pairs(tensors).items():
        if (name := inner_name(module)) in room.unused:
            continue
        if name not in room.shapes:
            raise Unsupported(
                f"it changes {module}, which is none of this model's projections for attention or an MLP. "
                "Embeddings, the head, routers and experts take no adapter"
            )
        (outputs, inputs), (rank, scaling) = room.shapes[name], _rank_and_scaling(config, module)
        if rank > room.max_rank:
            raise Unsupported(
                f"{module} has rank {rank}, and the limit is {room.max_rank} (EngineConfig.max_lora_rank)"
            )
        down = _scaled(a, tensors[a], (rank, inputs), 1, room.dtype)
        changes[name] = LowRank(down, _scaled(b, tensors[b], (outputs, rank), scaling, room.dtype))
    return changes


def _checked(config: dict[str, Any]) -> dict[str, Any]:
    for name, value in config.items():
        if value and name not in _HONOURED | _INERT and value not in _PLAIN_VALUES.get(name, ()):
            advice = "Merge the adapter into the weights, or drop the field if it has no effect"
            raise Unsupported(f"{name}={value!r} is not honoured. {advice}")
    if type(config.get("use_rslora") or False) is not bool:
        raise Unsupported("use_rslora must be true or false")
    return config


def _pairs(names: Iterable[str]) -> dict[str, list[str]]:
    """The names of A and B, by the trainer's name for their module."""
    pairs: dict[str, list[str]] = {}
    for name in sorted(names):
        if not (factor := _FACTOR.fullmatch(name)):
            raise Unsupported(f"its tensor {name} is not the lora_A or lora_B of a projection")
        if is_for_text(factor[1]):
            pairs.setdefault(factor[1], []).append(name)
    if lone := [module for module, pair in pairs.items() if len(pair) != 2]:
        raise Unsupported(f"{lone[0]} must have one lora_A and one lora_B")
    if not pairs:
        raise Unsupported("it changes nothing in the language model")
    return pairs


def _rank_and_scaling(config: Mapping[str, Any], module: str) -> tuple[int, float]:
    def setting(name: str, patterns: str) -> Any:
        """As in PEFT: the first pattern that matches the end of the module's name, and otherwise 8 by default."""
        own = config.get(patterns) or {}
        with explained(f"{patterns} in {LORA_FILES[0]} must map regular expressions to numbers"):
            return next((own[it] for it in own if re.fullmatch(rf"(.*\.)?({it})", module)), config.get(name, 8))

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float):
        raise Unsupported(f"{module} needs a whole r above 0 and a number as lora_alpha, not {rank!r} and {alpha!r}")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _scaled(name: str, tensor: Tensor, shape: tuple[int, int], scaling: float, held_as: torch.dtype) -> Tensor:
    if tensor.shape != shape:
        raise Unsupported(f"{name} is {list(tensor.shape)}, where the model and the rank need {list(shape)}")
    if tensor.dtype not in FLOATS.values():
        raise Unsupported(f"{name} is not bf16, fp16 or fp32")
    values = tensor.to(torch.float32).mul_(scaling)
    if not np.abs(values.numpy()).max() <= torch.finfo(held_as).max:
        raise Unsupported(f"{name} holds NaN or infinity, once it is scaled and held as {held_as}")
    return values
