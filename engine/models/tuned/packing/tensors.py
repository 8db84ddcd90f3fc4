"""A checkpoint's tensors by their names inside the language model, with an account of which have been read."""

import torch
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.weights import FLOATS, StoredTensor, Weights, inner_name, is_for_text
from trueodds.ops.quantized import Rows, as_floats


class Tensors:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        """Matrices are rounded to `dtype`, unless it is the checkpoint's own: then a wider one stays wide."""
        if weights.pickled or weights.undecoded:
            raise Unsupported(weights.undecoded or "its weights are not in safetensors files")
        self._weights, self.rounded_to = weights, None if dtype == weights.dtype else dtype
        self._stored_names = {inner_name(name): name for name in weights.tensors}
        self._unread = {name for name in weights.tensors if is_for_text(name)}
        self.skipped: set[str] = set()
        self.used = {inner_name(name): weights.tensors[name] for name in sorted(self._unread)}

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def read(self, name: str, *shape: int) -> Tensor:
        return as_floats(self._checked(name, shape))

    def matrix(self, name: str, *shape: int, transposed: bool = False) -> Rows:
        """[..., outputs, inputs], quantized as it is stored. `transposed` is for a family that swaps the two."""
        if transposed and name in self and not self._stored(name).outputs_first:
            return self.read(name, *shape[:-2], shape[-1], shape[-2]).mT
        return self._checked(name, shape)

    def skip(self, *names: str) -> None:
        """They may be there, and have no use."""
        self.skipped.update(names)
        self._unread.difference_update(self._stored_names.get(name) for name in names)

    def check_all_read(self) -> None:
        for name in sorted(self._unread):
            if not self._weights.is_zero_bias(name):
                raise Unsupported(f"the tuned decoder has no place for the tensor {self._weights.tensors[name].name}")

    def _stored(self, name: str) -> StoredTensor:
        return self._weights.tensors[self._stored_names[name]]

    def _checked(self, name: str, shape: tuple[int, ...]) -> Rows:
        if name not in self:
            raise Unsupported(f"the checkpoint has no tensor {self._weights.name_in_file(name)}")
        stored = self._stored(name)
        if stored.shape != shape:
            raise Unsupported(f"{stored.name} is {list(stored.shape)} where the config says {list(shape)}")
        if stored.dtype not in FLOATS.values():
            raise Unsupported(f"{stored.name} is not bf16, fp16 or fp32")
        self._unread.discard(self._stored_names[name])
        return self._weights.read(self._stored_names[name])
