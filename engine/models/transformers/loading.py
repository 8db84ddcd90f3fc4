"""Loads transformers' own model of a checkpoint, and refuses one whose weights would be random or misread."""

import copy
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.weights import STALE_BUFFER
from trueodds.engine.models.transformers.linears import pack_linears
from trueodds.ops.protocol import Kernels, Pool, Weight
from trueodds.ops.quantized import as_floats

logger = logging.getLogger("trueodds.engine")

_LAYER = re.compile(r".*?\.\d+(?=\.)")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences its warnings about loading and attention, which the plan already covers."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def load(checkpoint: Checkpoint, kernels: Kernels[Weight, Pool]) -> Any:
    """With the head that its task needs, on the kernels' device."""
    dtype, loader, embeds = kernels.dtype, _auto_class(checkpoint), checkpoint.task == "embed"
    config, weights, widened = copy.deepcopy(checkpoint.config), checkpoint.weights, None
    if not weights.undecoded:
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
    if weights.quantized:
        widened = {name: as_floats(weights.read(name)).to(dtype) for name in weights.tensors}
        with torch.device("meta"):  # Only a model's own class takes tensors in place of a folder.
            loader = type(loader.from_config(copy.deepcopy(config), trust_remote_code=checkpoint.trust_remote_code))
        config = config if isinstance(config, loader.config_class) else config.get_text_config(decoder=True)
    model, report = loader.from_pretrained(
        None if widened else checkpoint.folder,
        state_dict=widened,
        config=config,
        dtype=dtype,
        attn_implementation="eager" if checkpoint.predicts_tokens else None,
        trust_remote_code=checkpoint.trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they are reported, and can be named.
    )
    # transformers would go on in each of these cases, with weights that are random or misread.
    if weights.undecoded and not getattr(model, "hf_quantizer", None):
        raise Unsupported("transformers does not know that method")
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise Unsupported(f"{name} is {list(stored)} where the config says {list(wanted)}")
    if missing := [name for name in report["missing_keys"] if not (embeds and name.startswith("pooler."))]:
        raise Unsupported(f"the checkpoint has no tensor {min(missing)}")
    unused = sorted(
        name for name in report["unexpected_keys"] if not (STALE_BUFFER.search(name) or weights.is_zero_bias(name))
    )
    modules = dict(model.named_modules())
    for name in unused:
        if (layer := _LAYER.match(name)) and {layer[0], layer[0].partition(".")[2]} & modules.keys():
            raise Unsupported(f"its config has no place for the tensor {name}")
    if unused and not embeds:
        logger.warning("%d tensors lie outside the language model and are not used, such as %s", len(unused), unused[0])
    return model.to(kernels.device).requires_grad_(False)


def move_to_kernels(model: Any, checkpoint: Checkpoint, kernels: Kernels[Weight, Pool], dtype: torch.dtype) -> None:
    """On the CPU, its linear layers then hold their weights as `dtype`."""
    if (kernels.device.type, kernels.dtype) == ("cpu", torch.float32):
        pack_linears(model, kernels, dtype, lossless=dtype == checkpoint.weights.dtype)


def _auto_class(checkpoint: Checkpoint) -> Any:
    kind, own = type(checkpoint.config), getattr(checkpoint.config, "auto_map", {})
    if checkpoint.task == "embed":  # Of an encoder-decoder such as T5, only the encoder.
        halved = "AutoModel" not in own and kind in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        return transformers.AutoModelForTextEncoding if halved else transformers.AutoModel
    if not checkpoint.predicts_tokens:
        return transformers.AutoModelForSequenceClassification
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in own:
        return transformers.AutoModelForCausalLM
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise Unsupported(f"{checkpoint.config.model_type} is not a causal language model")
