"""A checkpoint's tensors by their names inside the language model, with an account of which have been read."""

import math
import re

import torch
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.weights import Weights

_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)*")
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


class Tensors:
    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        """Matrices are rounded to `dtype`, unless it is the checkpoint's own: then a wider one stays wide."""
        if weights.pickled:
            raise Unsupported("its weights are not in safetensors files")
        self._weights, self.rounded_to = weights, None if dtype == weights.dtype else dtype
        self._stored_names = {_WRAPPERS.sub("", name): name for name in weights.tensors}
        self._unread = {name for name in weights.tensors if not _WRAPPERS.sub("", name).startswith(_UNUSED)}
        self.parameter_count = sum(math.prod(weights.tensors[name].shape) for name in self._unread)

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise Unsupported(f"the checkpoint has no tensor {name}")
        name = self._stored_names[name]
        stored = self._weights.tensors[name]
        if stored.shape != shape:
            raise Unsupported(f"{name} is {list(stored.shape)} where the config says {list(shape)}")
        if stored.dtype is None:
            raise Unsupported(f"{name} is not bf16, fp16 or fp32")
        self._unread.discard(name)
        return self._weights.read(name)

    def skip(self, *names: str) -> None:
        """They may be there, and have no use."""
        self._unread.difference_update(self._stored_names.get(name) for name in names)

    def check_all_read(self) -> None:
        if self._unread:
            raise Unsupported(f"the tuned decoder has no place for the tensor {min(self._unread)}")
