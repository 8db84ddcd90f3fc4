"""A checkpoint's weight files: what their headers say, and their tensors one at a time."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from trueodds.engine.checkpoint.failures import explained
from trueodds.engine.errors import StartupError

# In order of preference. A sharded checkpoint has NAME.index.json in the file's place.
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
# Masks and frequencies that old checkpoints saved, and that follow from the config.
STALE_BUFFER = re.compile(r"\.(inv_freq|causal_mask|(attn|attention)\.(masked_)?bias)$")
_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it is not one of the three that the kernels take.


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path) -> "Weights":
        files = weight_files(folder)
        if not files:
            raise StartupError(f"{folder} has no weights: expected model.safetensors, or its shards and their index.")
        tensors: dict[str, StoredTensor] = {}
        for file in files:
            if not file.is_file():
                raise StartupError(f"{file} is missing, though the checkpoint's index lists it. Download it again.")
            # In the hub's cache the file is a link, and a new download would only link to the same bytes.
            stored = file.resolve() if file.is_symlink() else "it"
            with explained(f"{file} is truncated or damaged; delete {stored} and download it again"):
                tensors |= _read_header(file)
        return cls({name: tensor for name, tensor in tensors.items() if not STALE_BUFFER.search(name)})

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The one that most parameters have."""
        counts: Counter[torch.dtype] = Counter()
        for tensor in self.tensors.values():
            if tensor.dtype is not None:
                counts[tensor.dtype] += math.prod(tensor.shape)
        return counts.most_common(1)[0][0] if counts else torch.float32

    @property
    def pickled(self) -> bool:
        return any(_is_pickle(tensor.file) for tensor in self.tensors.values())

    def read(self, name: str) -> Tensor:
        """A view of a safetensors file. Each has a mapping of its own, so its pages leave memory when it does."""
        with safe_open(self.tensors[name].file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


def weight_files(folder: Path, names: tuple[str, ...] = WEIGHT_NAMES) -> list[Path]:
    """The files that hold the weights. Those that an index lists need not exist."""
    for name in names:
        if (folder / name).is_file():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.is_file():
            with explained(f"{index} is not a valid index"):
                return [folder / shard for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return []


def _is_pickle(file: Path) -> bool:
    return file.suffix != ".safetensors"


def _read_header(file: Path) -> dict[str, StoredTensor]:
    if _is_pickle(file):
        return {
            name: StoredTensor(file, tuple(tensor.shape), tensor.dtype if tensor.dtype in _FLOATS.values() else None)
            for name, tensor in torch.load(file, map_location="meta", weights_only=True).items()
        }
    with safe_open(file, "pt") as opened:
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
        return {
            name: StoredTensor(file, tuple(part.get_shape()), _FLOATS.get(part.get_dtype()))
            for name, part in slices.items()
        }
