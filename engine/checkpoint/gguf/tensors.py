"""A GGUF file's tensors as transformers has them: this undoes what llama.cpp's converter did to each."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from gguf.quants import dequantize
from torch import Tensor
from transformers.configuration_utils import PreTrainedConfig

from trueodds.engine.checkpoint.failures import explained
from trueodds.engine.checkpoint.gguf.blocks import BLOCK_TYPES
from trueodds.engine.checkpoint.gguf.header import Header, TensorInfo
from trueodds.engine.checkpoint.gguf.names import Names
from trueodds.engine.checkpoint.weights import FLOATS, StoredTensor, Weights
from trueodds.ops.quantized import Quantized, Rows, as_floats

_IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_LAYER = re.compile(r"blk\.(\d+)\.(\w+(?:\.conv)?)")
_HALVES = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
# llama.cpp turns neighbours in these, where transformers turns a head's two halves.
_INTERLEAVED_ROPE = ("llama", "mixtral", "smollm3", "granite", "granitemoe")
_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def read_floats(info: TensorInfo) -> Tensor:
    return as_floats(_stored(info).read()).float()


def read_weights(header: Header, config: PreTrainedConfig) -> Weights:
    names, tensors = Names(config.model_type), {}
    guesses_ahead = header.metadata.get(f"{header.metadata['general.architecture']}.nextn_predict_layers")
    for info in header.tensors.values():
        layer = _LAYER.match(info.name)
        if info.name in _IN_THE_CONFIG or (guesses_ahead and layer and int(layer[1]) >= config.num_hidden_layers):
            continue
        # Cut while they are still bytes, so that reading a part decodes no more than that part.
        stacked = layer and layer[2].endswith("_exps") and len(info.shape) > 1
        for expert, whole in enumerate(info.unstacked() if stacked else [info]):
            for name, part in _unfused(whole, config):
                tensors[names.in_transformers(name).replace("{}", str(expert))] = _restored(name, _stored(part), config)
    return Weights(tensors, names.in_file)


def _stored(info: TensorInfo) -> StoredTensor:
    kind = info.type.name
    stored = partial(StoredTensor, info.file, info.name, info.shape, outputs_first=True)
    if kind in FLOATS:
        return stored(FLOATS[kind], lambda: info.blocks().view(FLOATS[kind])[..., 0])
    if kind in BLOCK_TYPES and len(info.shape) > 1:
        coding, decode = BLOCK_TYPES[kind]
        return stored(coding, lambda: Quantized(coding, info.shape, (info.blocks(),), decode), kind)
    return stored(torch.float32, partial(_widened, info), kind)


def _widened(info: TensorInfo) -> Tensor:
    with explained(f"Cannot decode the tensor {info.name} in {info.file}"):
        return torch.from_numpy(dequantize(info.blocks().flatten(-2).numpy(), info.type))


def _changed(tensor: StoredTensor, change: Callable[[Rows], Rows], shape: tuple[int, ...] = ()) -> StoredTensor:
    return replace(tensor, shape=shape or tensor.shape, read=lambda: change(tensor.read()))


def _reordered(tensor: StoredTensor, places: Tensor) -> StoredTensor:
    return _changed(tensor, lambda rows: rows[places])


def _unfused(info: TensorInfo, config: PreTrainedConfig) -> Iterator[tuple[str, TensorInfo]]:
    """A converter may join matrices that have one input. Each comes with the name that it would have alone."""
    layer, first = _LAYER.match(info.name), 0
    if not (layer and (heights := _fused_heights(layer[2], int(layer[1]), info.shape[0], config))):
        yield info.name, info
        return
    for role, height in heights.items():
        yield info.name.replace(layer[2], role), info.rows(first, height)
        first += height


def _fused_heights(role: str, layer: int, rows: int, config: PreTrainedConfig) -> dict[str, int]:
    """One of them takes the rest, so that a wrong size shows there."""
    if role == "attn_qkv_gate":
        gate = config.linear_num_value_heads * config.linear_value_head_dim
        return {"attn_qkv": rows - gate, "attn_gate": gate}
    if role in _HALVES:
        return dict(zip(_HALVES[role], (rows // 2, rows - rows // 2), strict=True))
    recurrent = (getattr(config, "layer_types", None) or [])[layer : layer + 1] == ["linear_attention"]
    if role != "attn_qkv" or recurrent or config.model_type in ("phi3", "gpt2"):
        return {}
    own = config.per_layer_config[layer] if config.is_heterogeneous else config
    keys = own.num_key_value_heads * own.head_dim
    return {"attn_q": rows - 2 * keys, "attn_k": keys, "attn_v": keys}


def _restored(name: str, tensor: StoredTensor, config: PreTrainedConfig) -> StoredTensor:
    """A tensor of a wrong shape is left as it is, to be refused by its name."""
    family, shape, role = config.model_type, tensor.shape, layer[2] if (layer := _LAYER.match(name)) else ""
    if family in _NORMS_PLUS_ONE and name.endswith("norm.weight") and role != "ssm_norm":
        return _changed(tensor, lambda weight: as_floats(weight).float() - 1)
    if family in _INTERLEAVED_ROPE and role in ("attn_q", "attn_k") and shape[0] % (config.head_dim or 1) == 0:
        return _reordered(tensor, torch.arange(shape[0]).view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten())
    if role == "ffn_gate_inp_shexp" and len(shape) == 1:
        return _changed(tensor, lambda weight: as_floats(weight)[None], (1, *shape))
    if family.startswith("qwen3_5"):
        tensor = _value_heads_grouped(role, tensor, config)
    if role == "ssm_a":
        return _changed(tensor, lambda rates: torch.tensor([math.log(-it) for it in as_floats(rates).tolist()]))
    if role in ("ssm_conv1d", "shortconv.conv") and len(shape) == 2:
        return _changed(tensor, lambda taps: as_floats(taps)[:, None], (shape[0], 1, shape[1]))
    return tensor


def _value_heads_grouped(role: str, tensor: StoredTensor, config: PreTrainedConfig) -> StoredTensor:
    """A file has the first value head of each key head, then all the second ones. Queries and keys come before them."""
    heads, key_heads, wide = config.linear_num_value_heads, config.linear_num_key_heads, config.linear_value_head_dim
    width = wide if role in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out") else 1
    size = tensor.shape[-1 if role == "ssm_out" else 0]
    by_head = width > 1 or role in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")
    if not by_head or heads == key_heads or heads % key_heads or size < heads * width:
        return tensor
    places, before = torch.arange(size), size - heads * width
    places = torch.cat([places[:before], places[before:].view(-1, key_heads, width).transpose(0, 1).flatten()])
    if role != "ssm_out":
        return _reordered(tensor, places)
    return _changed(
        tensor, lambda it: replace(it, order=places.argsort()) if isinstance(it, Quantized) else it[:, places]
    )
