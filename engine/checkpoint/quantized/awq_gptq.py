"""AWQ and GPTQ: integer codes packed into int32s, with a scale and a zero point for each group of inputs."""

import torch
from torch import Tensor

from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.quantized.matrices import SCALES, Parts, Settings, integer_matrix, unpack, values
from trueodds.engine.checkpoint.weights import StoredTensor

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word holds each of its 8 outputs.


def check_awq(settings: Settings) -> None:
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm" or settings.get("bits", 4) != 4:
        raise Unsupported(f"AWQ is read in 4 bits and the layout gemm, not in {settings.get('bits', 4)} and {layout}")


def check_gptq(settings: Settings) -> None:
    layout = _gptq_layout(settings)
    if layout not in ("gptq", "gptq_v2") or settings.get("bits") not in (2, 3, 4, 8):
        raise Unsupported(
            f"GPTQ is read in 2, 3, 4 or 8 bits and its own layout, not in {settings.get('bits')} and {layout}"
        )


def _gptq_layout(settings: Settings) -> str:
    stated = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else str(stated)


def _group(parts: Parts, scales: StoredTensor, inputs: int, settings: Settings) -> int:
    """A config with `dynamic` has other settings for some modules."""
    group, groups = settings.get("group_size", 128), parts.matrix_shape(scales)[0]
    group = inputs if group == -1 else inputs // groups if settings.get("dynamic") and inputs % groups == 0 else group
    if group < 1 or -(-inputs // group) != groups:
        raise parts.error(f"has {groups} groups, which does not fit {inputs} inputs in groups of {group}", scales)
    return min(int(group), inputs)


def _by_output(words: Tensor) -> Tensor:
    """From AWQ's [n, outputs / 8] to bytes [outputs, n]."""
    turned = words.T.contiguous()
    return (
        torch.stack([(turned >> 4 * place).to(torch.uint8) for place in _AWQ_ORDER], 1).bitwise_and_(15).flatten(0, 1)
    )


def read_awq(parts: Parts, settings: Settings) -> StoredTensor:
    inputs, words = parts.matrix_shape(parts.checked(parts.codes, [torch.int32]))
    scales = parts.take("scales", SCALES)
    group = _group(parts, scales, inputs, settings)
    parts.checked(scales, SCALES, (scales.shape[0], 8 * words))
    zeros = parts.take("qzeros", [torch.int32], (scales.shape[0], words))
    if inputs % 2:
        raise parts.error("has an odd number of inputs")

    def read() -> tuple[Tensor, Tensor, Tensor, None]:
        # Two inputs to a byte, in place of two outputs.
        packed = values(parts.codes)
        even, odd = _by_output(packed[::2]), _by_output(packed[1::2])
        return even.add_(odd, alpha=16), values(scales).T, _by_output(values(zeros)), None

    return integer_matrix(parts, "AWQ int4", (8 * words, inputs), 4, (1, group), scales.dtype, read, symmetric=False)


def read_gptq(parts: Parts, settings: Settings) -> StoredTensor:
    words, outputs = parts.matrix_shape(parts.checked(parts.codes, [torch.int32]))
    scales, zeros = parts.take("scales", SCALES), parts.take("qzeros", [torch.int32])
    bits = 32 * parts.matrix_shape(zeros)[1] // outputs if settings.get("dynamic") else settings["bits"]
    if bits not in (2, 3, 4, 8) or 32 * words % bits or outputs * bits % 32:
        raise parts.error(f"is {[words, outputs]}, which does not fit codes of {bits} bits")
    inputs = 32 * words // bits
    group = _group(parts, scales, inputs, settings)
    parts.checked(scales, SCALES, (scales.shape[0], outputs))
    parts.checked(zeros, [torch.int32], (scales.shape[0], outputs * bits // 32))
    groups = None
    if "g_idx" in parts or settings.get("desc_act"):
        groups = parts.take("g_idx", [torch.int32, torch.int64], (inputs,))

    def read() -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        points = (_plus_one if _gptq_layout(settings) == "gptq" else unpack)(values(zeros), bits)
        return values(parts.codes).T, values(scales).T, points.T, parts.order(groups, group)

    return integer_matrix(
        parts, f"GPTQ int{bits}", (outputs, inputs), bits, (1, group), scales.dtype, read, symmetric=False
    )


def _plus_one(words: Tensor, bits: int) -> Tensor:
    """The first version stores each zero point less 1. GPTQModel subtracts whole words, where a 0 borrows."""
    if 32 % bits:
        return unpack(words, bits).add(1).remainder(2**bits)
    return unpack(words + sum(1 << shift for shift in range(0, 32, bits)), bits)
