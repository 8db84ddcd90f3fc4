"""A checkpoint's weight files: what their headers say, and their tensors one at a time."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trueodds.engine.checkpoint.failures import damaged, explained
from trueodds.engine.errors import StartupError
from trueodds.ops.quantized import Coding, Quantized, Rows, WeightFormat, as_floats

# A file that someone cuts short while it is mapped kills the process. "pread" copies each tensor instead,
# and keeps the file open, so that it may also be renamed or deleted.
Backend = Literal["mmap", "pread"]

# In order of preference. A sharded checkpoint has NAME.index.json in the file's place.
WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
# Masks and frequencies that old checkpoints saved, and that follow from the config.
STALE_BUFFER = re.compile(r"\.(inv_freq|causal_mask|position_ids|token_type_ids|(attn|attention)\.(masked_)?bias)$")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}  # Those that the kernels take.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|bert|roberta)\.)*")
# Models are served as text, a token at a time: these are for images, for sound, and for guessing tokens ahead.
_UNUSED = (
    "vision_tower.",
    "multi_modal_projector.",
    "visual.",
    "embed_vision.",
    "audio_tower.",
    "embed_audio.",
    "mtp.",
)
_LONGEST_HEADER = 10**8  # The format's own limit, in bytes.
_DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str  # In the file.
    shape: tuple[int, ...]
    format: WeightFormat | None  # What `read` gives. None for a dtype that nothing here takes.
    read: Callable[[], Rows]  # A view of the file where it can be, whose pages leave memory when it does.
    kind: str = ""  # For people, if the file quantized it: Q4_K.
    outputs_first: bool = False  # A matrix lies [outputs, inputs], even in a family that saves it the other way round.

    @property
    def dtype(self) -> torch.dtype:
        """A float that holds it, if it is quantized."""
        return self.format.exact_dtype if isinstance(self.format, Coding) else self.format or torch.float64


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, StoredTensor]  # By transformers' names.
    name_in_file: Callable[[str], str] = str  # For telling people which tensor is missing.
    meant_for_rounded_activations: bool = False
    pickled: bool = False
    undecoded: str = ""  # If they are quantized in a way that is left to transformers, a clause that says so.

    @classmethod
    def open(cls, folder: Path, backend: Backend = "mmap") -> "Weights":
        files = weight_files(folder)
        if not files:
            raise StartupError(f"{folder} has no weights: expected model.safetensors, or its shards and their index.")
        tensors: dict[str, StoredTensor] = {}
        for file in files:
            if not file.is_file():
                raise StartupError(f"{file} is missing, though the checkpoint's index lists it. Download it again.")
            with explained(damaged(file)):
                tensors |= _read_header(file, backend)
        used = {name: tensor for name, tensor in tensors.items() if not STALE_BUFFER.search(name)}
        return cls(used, pickled=any(map(_is_pickle, files)))

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())

    @property
    def dtype(self) -> torch.dtype:
        """The float that most parameters have, or a wider one if it takes that to hold those that are quantized."""
        counts: Counter[torch.dtype] = Counter()
        for tensor in self.tensors.values():
            if tensor.dtype in FLOATS.values():
                counts[tensor.dtype] += math.prod(tensor.shape)
        usual = counts.most_common(1)[0][0] if counts else torch.float32
        return reduce(torch.promote_types, {it.dtype for it in self.tensors.values() if it.kind}, usual)

    @property
    def coding(self) -> Coding | None:
        """That of its first quantized matrix."""
        return next((it.format for it in self.tensors.values() if isinstance(it.format, Coding)), None)

    @property
    def quantized(self) -> bool:
        return any(tensor.kind for tensor in self.tensors.values())

    def is_zero_bias(self, name: str) -> bool:
        """AutoGPTQ gives one to layers that have none."""
        return (
            name.endswith(".bias")
            and name in self.tensors
            and not self.pickled
            and not as_floats(self.read(name)).any()
        )

    def read(self, name: str) -> Rows:
        """A quantized tensor is checked as it is decoded."""
        rows = self.tensors[name].read()
        if isinstance(rows, Quantized):
            return replace(rows, decode=partial(_decode_checked, self.tensors[name], rows.coding, rows.decode))
        return rows


def _decode_checked(
    tensor: StoredTensor, coding: Coding, decode: Callable[..., Sequence[Tensor]], *stored: Tensor
) -> Sequence[Tensor]:
    codes, *factors = decode(*stored)
    has_nan = coding.fp8 and (codes & 127).max() == 127  # The kernels would read that as a number.
    if has_nan or not all(it.abs().max() < math.inf for it in factors if it.is_floating_point()):
        raise StartupError(f"The tensor {tensor.name} in {tensor.file} holds NaN or infinity.")
    return codes, *factors


def dtype_name(dtype: WeightFormat) -> str:
    """As settings and messages spell it: bfloat16."""
    return str(dtype).removeprefix("torch.")


def inner_name(name: str) -> str:
    """Inside the language model, whatever wraps that. The first BERTs had TensorFlow's names for a norm's parts."""
    return (
        _WRAPPERS.sub("", name)
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias")
    )


def is_for_text(name: str) -> bool:
    return not inner_name(name).startswith(_UNUSED)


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


def _read_header(file: Path, backend: Backend) -> dict[str, StoredTensor]:
    listed: dict[str, tuple[Sequence[int], torch.dtype | None]]
    read: Callable[[str], Tensor] = partial(_map_tensor, file)
    if _is_pickle(file):
        listed = {name: (it.shape, it.dtype) for name, it in torch.load(file, "meta", weights_only=True).items()}
    else:
        try:
            opened = safe_open(file, "pt", backend=backend)
        except SafetensorError:
            _check_length(file)
            raise
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
        listed = {name: (it.get_shape(), _DTYPES.get(it.get_dtype())) for name, it in slices.items()}
        read = opened.get_tensor if backend == "pread" else read
    return {
        name: StoredTensor(file, name, tuple(shape), dtype, partial(read, name))
        for name, (shape, dtype) in listed.items()
    }


def _check_length(file: Path) -> None:
    """safetensors would not say which tensor is cut."""
    size = file.stat().st_size
    with file.open("rb") as opened:
        if (start := 8 + int.from_bytes(opened.read(8), "little")) > min(size, _LONGEST_HEADER):
            raise ValueError("its header runs past its end")
        header = json.loads(opened.read(start - 8))
    ends = [(start + it["data_offsets"][1], name) for name, it in header.items() if name != "__metadata__"]
    for end, name in sorted(ends):
        if end > size:
            raise ValueError(f"the tensor {name} ends at byte {end:,} of {size:,}")


def _map_tensor(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor
