"""Rotary position tables, from a config's `rope_parameters`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trueodds.engine.checkpoint.failures import Unsupported

# "dynamic" changes only past max_position_embeddings, which is never served; "longrope" only past `rope_switch`.
_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3")
_ROWS_AT_ONCE = 4096  # Bounds the fp64 scratch.


def rotary_table(config: PreTrainedConfig, layer_type: str | None, rotated: int, positions: int) -> Tensor:
    """fp32 [positions, rotated]: cosines, then sines. A row's bits depend on nothing but its position."""
    frequencies, scale = _frequencies(config, layer_type, rotated)
    table = np.empty((positions, rotated), np.float32)
    for start in range(0, positions, _ROWS_AT_ONCE):
        rows = table[start : start + _ROWS_AT_ONCE]
        # The angle is rounded to fp32, as it was in training. torch's cosine would round by place in a thread's share.
        angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), frequencies.numpy()).astype(np.float64)
        rows[:] = np.hstack([np.cos(angles), np.sin(angles)]) * scale
    return torch.from_numpy(table)


def _frequencies(config: PreTrainedConfig, layer_type: str | None, rotated: int) -> tuple[Tensor, float]:
    parameters: Any = config.rope_parameters
    rope = parameters if layer_type is None else parameters[layer_type]
    kind = rope["rope_type"]
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated), 1.0
    if kind not in _SCALINGS:
        raise Unsupported(f"the tuned decoder has no rope of type {kind!r}")
    return ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
