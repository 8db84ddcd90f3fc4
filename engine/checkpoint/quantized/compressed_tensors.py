"""compressed-tensors' formats. Of the config's schemes, a matrix has the one that its tensors' shapes fit."""

import torch
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.quantized.matrices import (
    SCALES,
    Block,
    Parts,
    Settings,
    fp8_matrix,
    integer_matrix,
    mxfp4_matrix,
    nvfp4_matrix,
    unpack,
    values,
)
from trueodds.engine.checkpoint.weights import StoredTensor

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


def check(settings: Settings) -> None:
    groups = settings.get("config_groups") or {}
    for stated in {settings.get("format"), *(group.get("format") for group in groups.values())} - {None, *_FORMATS}:
        raise Unsupported(f"compressed-tensors' format {stated!r} is not read")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise Unsupported("compressed-tensors' sparse formats are not read")
    if settings.get("transform_config"):
        raise Unsupported("compressed-tensors' transform_config is not applied")


def rounds_activations(settings: Settings) -> bool:
    groups = (settings.get("config_groups") or {}).values()
    rounded = (group.get("input_activations") or group.get("output_activations") for group in groups)
    return bool(settings.get("kv_cache_scheme") or any(rounded))


def _schemes(settings: Settings) -> list[Settings]:
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _blocks(settings: Settings) -> list[Block]:
    blocks = [it.get("block_structure") or (1, it.get("group_size") or 0) for it in _schemes(settings)]
    return [(rows, columns) for rows, columns in blocks if columns > 0]


def read_unpacked(parts: Parts, settings: Settings) -> StoredTensor:
    """A byte for each weight."""
    if parts.codes.format != torch.int8:
        return fp8_matrix(parts, "weight_scale", _blocks(settings))
    return _integers(parts, settings, parts.matrix_shape(parts.codes), 8, packed=False)


def read_packed(parts: Parts, settings: Settings) -> StoredTensor:
    outputs, words = parts.matrix_shape(parts.checked(parts.codes, [torch.int32, torch.uint8]))
    if parts.codes.format == torch.uint8:
        nvfp4, shape = "weight_global_scale" in parts, (outputs, 2 * words)
        counts = outputs, -(-shape[1] // (16 if nvfp4 else 32))
        scales = parts.take("weight_scale", [torch.float8_e4m3fn if nvfp4 else torch.uint8], counts)
        if nvfp4:
            return nvfp4_matrix(parts, shape, scales, parts.take("weight_global_scale", SCALES, (1,)))
        return mxfp4_matrix(parts, shape, scales)
    stated = parts.take("weight_shape", [torch.int64, torch.int32], (2,))
    rows, inputs = values(stated).tolist()
    fitting = {it["num_bits"] for it in _schemes(settings) if -(-inputs * it["num_bits"] // 32) == words}
    if rows != outputs or len(fitting) != 1:
        raise parts.error(f"is {[outputs, words]}, which fits no num_bits of the config to {[rows, inputs]}")
    return _integers(parts, settings, (outputs, inputs), fitting.pop(), packed=True)


def _integers(parts: Parts, settings: Settings, shape: tuple[int, int], bits: int, *, packed: bool) -> StoredTensor:
    scales, zeros = parts.take("weight_scale", SCALES), None
    block = parts.block_of(scales, shape, _blocks(settings))
    if "weight_zero_point" in parts or not any(it.get("symmetric", True) for it in _schemes(settings)):
        zeros = parts.take("weight_zero_point", [torch.int8, torch.int32])
        by_word = -(-shape[0] * bits // 32), -(-shape[1] // block[1])
        parts.checked(zeros, [zeros.dtype], by_word if zeros.format == torch.int32 else scales.shape)
    groups = parts.take("weight_g_idx", [torch.int32], shape[1:]) if "weight_g_idx" in parts else None

    def read() -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        points = None if zeros is None else values(zeros)
        if points is not None and points.dtype == torch.int32:
            points = unpack(points.T, bits).T[: shape[0]]
        elif points is not None:
            points = points.view(torch.uint8) + 2 ** (bits - 1)
        return values(parts.codes), values(scales), points, parts.order(groups, block[1])

    kind = f"compressed int{bits}"
    return integer_matrix(
        parts, kind, shape, bits, block, scales.dtype, read, symmetric=zeros is None, signed=not packed
    )
