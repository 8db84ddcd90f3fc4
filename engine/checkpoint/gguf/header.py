"""A GGUF file's metadata and its table of tensors, checked against the file's size.

The `gguf` package's reader trusts the counts that it finds, and takes many seconds over a large vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType
from torch import Tensor

from trueodds.engine.checkpoint.failures import damaged, explained
from trueodds.engine.checkpoint.hub import split_parts
from trueodds.engine.errors import StartupError

_LENGTH = struct.Struct("<Q")
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # By GGUFValueType.
_MOST_AXES = 4
_MOST_ITEMS = 2**22  # Of an array, and of keys and tensors. The longest real one, of merges, has half a million.


class TensorInfo(NamedTuple):
    file: Path
    name: str
    shape: tuple[int, ...]  # In torch's order.
    type: GGMLQuantizationType
    start: int

    @property
    def size(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block * block_bytes

    def rows(self, first: int, count: int) -> "TensorInfo":
        """Along its first axis."""
        return self._replace(shape=(count, *self.shape[1:]), start=self.start + self.size * first // self.shape[0])

    def unstacked(self) -> list["TensorInfo"]:
        return [self.rows(index, 1)._replace(shape=self.shape[1:]) for index in range(self.shape[0])]

    def blocks(self) -> Tensor:
        """Bytes [..., blocks, a block's bytes], in a mapping of their own: its pages leave memory when they do."""
        # Python's own mappings each keep the file open, and a layer may have a thousand experts' matrices.
        flat = torch.from_file(str(self.file), size=self.start + self.size, dtype=torch.uint8)[self.start :]
        return flat.view(*self.shape[:-1], -1, GGML_QUANT_SIZES[self.type][1])


@dataclass(frozen=True)
class Header:
    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @classmethod
    def read(cls, file: Path) -> "Header":
        """`file` may be any part of a split model."""
        first, *others = (_read_file(part) for part in split_parts(file))
        whole = replace(first, files=split_parts(file), tensors=dict(first.tensors))
        if (count := first.metadata.get("split.count") or 1) != len(whole.files):
            raise StartupError(f"{file} is one of {count} parts. Name them all as NAME-00001-of-{count:0>5}.gguf is.")
        for number, part in enumerate((first, *others)):
            if part.metadata.get("split.no", 0) != number:
                raise StartupError(f"{part.files[0]} is not part {number + 1} of its model.")
        for part in others:
            for name in whole.tensors.keys() & part.tensors.keys():
                raise StartupError(f"{part.files[0]} and {whole.tensors[name].file} both hold the tensor {name}.")
            whole.tensors.update(part.tensors)
        if (count := first.metadata.get("split.tensors.count", len(whole.tensors))) != len(whole.tensors):
            raise StartupError(
                f"{file} and its other parts hold {len(whole.tensors)} tensors, and should hold {count}."
            )
        return whole


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.position = data, 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def count(self) -> int:
        if (count := int(self.numbers("Q")[0])) > _MOST_ITEMS:
            raise ValueError(f"its header counts {count:,} items")
        return count

    def string(self) -> str:
        return self.take(_LENGTH.unpack(self.take(_LENGTH.size))[0]).decode()

    def value(self, kind: int) -> Any:
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self.numbers("I")[0], self.count())

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data) or size > 8 * _MOST_ITEMS:
            raise ValueError("its header runs past its end")
        return self._data[start : self.position]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the unknown type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))


def _read_file(file: Path) -> Header:
    if not file.is_file():
        raise StartupError(f"{file} is missing, and a split model needs all its parts.")
    with explained(f"Cannot read {file}"), file.open("rb") as opened:
        if opened.read(4) != b"GGUF":
            raise StartupError(f"{file} is no GGUF file. Give one, or the folder with config.json and the weights.")
        data = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    with data, explained(damaged(file)):
        reader = _Reader(data)
        if (version := reader.numbers("I", 2)[1]) not in (2, 3):
            raise StartupError(f"{file} is of GGUF's version {version}. Only 2 and 3 are read, in little-endian order.")
        tensor_count, key_count = reader.count(), reader.count()
        metadata = {reader.string(): reader.value(*reader.numbers("I")) for _ in range(key_count)}
        listed = [_tensor_info(reader, file) for _ in range(tensor_count)]
        end = first = reader.position + -reader.position % metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        tensors: dict[str, TensorInfo] = {}
        for info in sorted((it._replace(start=first + it.start) for it in listed), key=lambda it: it.start):
            if info.start + info.size > len(data):
                raise ValueError(f"the tensor {info.name} ends at byte {info.start + info.size:,} of {len(data):,}")
            if info.start < end or info.name in tensors:
                raise ValueError(f"the tensor {info.name} overlaps another")
            tensors[info.name], end = info, info.start + info.size
    return Header([file], metadata, tensors)


def _tensor_info(reader: _Reader, file: Path) -> TensorInfo:
    name, [axes] = reader.string(), reader.numbers("I")
    if not 0 < axes <= _MOST_AXES:
        raise ValueError(f"the tensor {name} has {axes} axes")
    shape, [kind], [start] = reader.numbers("Q", axes)[::-1], reader.numbers("I"), reader.numbers("Q")
    if kind not in GGML_QUANT_SIZES:
        raise StartupError(f"{file} holds {name} in ggml's type {kind}, which the gguf package does not know.")
    info = TensorInfo(file, name, shape, GGMLQuantizationType(kind), start)
    if not all(shape) or shape[-1] % GGML_QUANT_SIZES[info.type][0]:
        raise ValueError(f"the tensor {name} is {list(shape)}, which is not whole blocks of {info.type.name}")
    return info
