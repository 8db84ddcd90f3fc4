"""Rotary position tables, from a config's `rope_parameters`.

The powers, sines and cosines of torch and numpy differ in their last bits between processors, so these are our own.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal
from typing import Any

import numpy as np
import torch
from numpy.polynomial.polynomial import polyval
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from trueodds.engine.checkpoint.failures import Unsupported

# "dynamic" changes only past max_position_embeddings, which is never served; "longrope" only past `rope_switch`.
_SCALINGS = ("linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_ROWS_AT_ONCE = 256  # Keeps the fp64 scratch in the cache.
# 2π in two parts. The first is short, so that its multiples are exact.
_TURN_HIGH, _TURN_LOW = 6.2831854820251465, -1.748455600074497e-07
_TAYLOR = [(-1) ** (power // 2) / math.factorial(power) for power in range(30)]


def rotary_table(config: PreTrainedConfig, layer_type: str | None, rotated: int, positions: int) -> Tensor:
    """fp32 [positions, rotated]: cosines, then sines. A row's bits depend on nothing but its position."""
    with _RoundedPowers():
        frequencies, scale = _frequencies(config, layer_type, rotated)
    table = np.zeros((positions, 2, rotated // 2), np.float32)
    table[:, 0] = scale
    turning = frequencies.numpy()[: int(frequencies.count_nonzero())]  # A proportional rope's end in zeros.
    for start in range(0, positions, _ROWS_AT_ONCE):
        rows = table[start : start + _ROWS_AT_ONCE]
        # The angle and the scale are rounded to fp32, as they were in training.
        angles = np.outer(np.arange(start, start + len(rows), dtype=np.float32), turning)
        rows[..., : len(turning)] = _cosines_and_sines(angles.astype(np.float64)) * np.float32(scale)
    return torch.from_numpy(table).flatten(1)


def _frequencies(config: PreTrainedConfig, layer_type: str | None, rotated: int) -> tuple[Tensor, float]:
    parameters: Any = config.rope_parameters
    rope = parameters if layer_type is None else parameters[layer_type]
    kind = rope["rope_type"]
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated), 1.0
    if kind not in _SCALINGS:
        raise Unsupported(f"the tuned decoder has no rope of type {kind!r}")
    by_type: Any = config.per_layer_config
    own = by_type[layer_type] if layer_type and config.is_heterogeneous else config
    return ROPE_INIT_FUNCTIONS[kind](own, layer_type=layer_type)


class _RoundedPowers(TorchFunctionMode):
    """Within it, `number ** tensor` is correctly rounded, in transformers' formulas too."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__rpow__:
            return func(*args, **(kwargs or {}))
        exponents, base = args[0], Decimal(float(np.float32(args[1])))
        return exponents.new_tensor([float(Context(30).power(base, Decimal(it))) for it in exponents.tolist()])


def _cosines_and_sines(angles: NDArray[np.float64]) -> NDArray[np.float64]:
    turns = np.rint(angles / math.tau)
    rest = angles - turns * _TURN_HIGH - turns * _TURN_LOW
    return np.stack([polyval(rest * rest, _TAYLOR[::2]), rest * polyval(rest * rest, _TAYLOR[1::2])], 1)
