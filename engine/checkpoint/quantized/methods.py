"""Finds each method's matrices among a checkpoint's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.quantized import awq_gptq, compressed_tensors
from trueodds.engine.checkpoint.quantized.matrices import Parts, Settings, fp8_matrix, mxfp4_matrix
from trueodds.engine.checkpoint.weights import FLOATS, StoredTensor, Weights

Reader = Callable[[Parts, Settings], StoredTensor]

# For rounding activations, keys and values, which here is up to the arithmetic.
_UNUSED_SCALES = tuple(
    f"{role}_{kind}"
    for role in (".input", ".output", ".input_global", "activation", ".q", ".k", ".v", ".kv", ".prob")
    for kind in ("scale", "zero_point")
)


class _Method(NamedTuple):
    # By how the name of a matrix's codes ends: how its own name ends, and its reader.
    readers: Mapping[str, tuple[str, Reader]]
    check: Callable[[Settings], None] = lambda settings: None  # Raises Unsupported.
    rounds_activations: Callable[[Settings], bool] = lambda settings: False


def _read_fp8(parts: Parts, settings: Settings) -> StoredTensor:
    names = "weight_scale_inv", "weight_scale", "_scale_inv"  # Despite its name, it multiplies.
    block = settings.get("weight_block_size")
    return fp8_matrix(parts, next(filter(parts.__contains__, names), names[0]), [tuple(block)] if block else [])


def _read_mxfp4(parts: Parts, settings: Settings) -> StoredTensor:
    shape = parts.checked(parts.codes, [torch.uint8]).shape
    if len(shape) != 4 or shape[3] != 16:
        raise parts.error(f"is {list(shape)}, and should be [experts, outputs, blocks, 16]")
    return mxfp4_matrix(parts, (*shape[:2], 32 * shape[2]), parts.take("_scales", [torch.uint8], shape[:3]))


_FP8 = _Method({"weight": ("weight", _read_fp8), "": ("", _read_fp8)}, rounds_activations=lambda settings: True)
_METHODS: Mapping[str, _Method] = {
    "fp8": _FP8,
    "fbgemm_fp8": _FP8,
    "mxfp4": _Method({"_blocks": ("", _read_mxfp4)}),
    "awq": _Method({"qweight": ("weight", awq_gptq.read_awq)}, awq_gptq.check_awq),
    "gptq": _Method({"qweight": ("weight", awq_gptq.read_gptq)}, awq_gptq.check_gptq),
    "compressed-tensors": _Method(
        {
            "weight_packed": ("weight", compressed_tensors.read_packed),
            "weight": ("weight", compressed_tensors.read_unpacked),
        },
        compressed_tensors.check,
        compressed_tensors.rounds_activations,
    ),
}


def decoded(weights: Weights, settings: Settings) -> Weights:
    """Raises Unsupported for a method or a layout that is not read here."""
    if (method := _METHODS.get(name := str(settings.get("quant_method")))) is None or weights.pickled:
        raise Unsupported(f"the quantization_config's method {name} is not read" + " from a pickle" * bool(method))
    method.check(settings)
    tensors = {name: tensor for name, tensor in weights.tensors.items() if not name.endswith(_UNUSED_SCALES)}
    for ending, (own_ending, read) in method.readers.items():
        for name in [name for name in tensors if name.endswith(ending)]:
            if name in tensors and _holds_codes(tensors[name], ending):
                prefix = name.removesuffix(ending)
                tensors[prefix + own_ending] = read(Parts(tensors, prefix, ending), settings)
    return replace(weights, tensors=tensors, meant_for_rounded_activations=method.rounds_activations(settings))


def _holds_codes(tensor: StoredTensor, ending: str) -> bool:
    """Stacked experts have no ending to go by."""
    return not tensor.kind and (
        tensor.format not in FLOATS.values() if ending else tensor.format == torch.float8_e4m3fn
    )
