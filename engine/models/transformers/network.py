"""transformers' own model of a checkpoint, cut in two at its head so that logits are made only where wanted."""

import logging
from typing import Any

import torch
from torch import Tensor

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.models.transformers.loading import load, move_to_kernels
from trueodds.ops.protocol import Kernels, Pool, Weight
from trueodds.ops.reference import linear_in_fp32

logger = logging.getLogger("trueodds.engine")


class Network:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels[Weight, Pool], weight_dtype: torch.dtype) -> None:
        self.device, self.dtype = kernels.device, kernels.dtype
        self.model = load(checkpoint, kernels)
        if not isinstance(self.model.get_output_embeddings(), torch.nn.Linear):
            raise Unsupported("its logits do not come from one linear head")
        self._head_dtype = self.model.get_output_embeddings().weight.dtype
        move_to_kernels(self.model, checkpoint, kernels, weight_dtype)
        self._head = self.model.get_output_embeddings()
        if type(self._head) is not torch.nn.Linear and self._head_dtype.itemsize < 4:
            logger.warning("This model's head has code of its own, which rounds its logits to 16 bits.")
        self.hidden_size: int = self._head.in_features
        # The hook stays, and each call says what it wants of it: Ctrl-C could leave behind one that came and went.
        self._taken: list[Tensor] | None = None
        self._head.register_forward_pre_hook(self._before_head)
        # Models scale, cap and trim their logits under many names, so what follows the head is measured.
        small, huge = self._after_head(torch.tensor(2.0**-12)), self._after_head(torch.tensor(1e30))
        self.vocab_size = len(small)
        self._scale = float(small[0]) * 2.0**12
        self._cap = float(huge[0]) if huge[0] < 1e15 else None
        ramp = torch.linspace(-60, 60, self._head.out_features, device=self.device)
        if not torch.allclose(self._finish(ramp), self._after_head(ramp), rtol=1e-5, atol=1e-5):
            raise Unsupported("it does more to its logits than scale and cap them")

    def own_logits(self, ids: Tensor, **inputs: Any) -> Tensor:
        """ids [T] to fp32 [T, vocab_size], by the model's own forward with nothing cut or cached."""
        self._taken = None
        logits: Tensor = self.model(input_ids=ids.long()[None], use_cache=False, **inputs).logits
        return logits[0].float()

    def hidden(self, ids: Tensor, **inputs: Any) -> tuple[Tensor, Any]:
        """ids [T] to the head's input [T, hidden_size], and the model's output for the sake of its cache."""
        self._taken = []
        output = self.model(input_ids=ids.long()[None], **inputs)
        return self._taken[0][0].to(self.dtype), output

    def logits(self, hidden: Tensor) -> Tensor:
        self._taken = None
        if type(self._head) is torch.nn.Linear:
            sums = linear_in_fp32(hidden, self._head.weight, self._head.bias)
        else:
            sums = self._head(hidden.to(self._head_dtype)).float()
        return self._finish(sums).contiguous()

    def _before_head(self, _: torch.nn.Module, arguments: tuple[Tensor]) -> Tensor:
        if self._taken is None:
            return arguments[0]
        self._taken.append(arguments[0])
        return arguments[0][:, :0]

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits[..., : self.vocab_size] * self._scale
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    def _after_head(self, values: Tensor) -> Tensor:
        """The model's logits [vocab_size], if its head gave `values`. They are fp32, so no scale or cap is rounded."""
        with self._head.register_forward_hook(lambda _, __, out: values.to(self.device).expand(out.shape).clone()):
            return self.own_logits(torch.zeros(2, device=self.device))[0]
