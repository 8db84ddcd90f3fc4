"""Writes the files of a model whose shape is real and whose contents are not."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Shapes = Mapping[str, tuple[int, ...]]


def write_weights(folder: Path, shapes: Shapes, means: Mapping[str, float]) -> None:
    """bf16 noise. It is around 0, unless `means` has an ending of the tensor's name."""
    # Each tensor is another stretch of one run of noise: drawing a billion values would take longer than all the rest.
    size = max(map(math.prod, shapes.values())) + len(shapes)
    noise = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)).mul(0.02).to(torch.bfloat16)
    noise = noise.repeat(size // len(noise) + 1)
    tensors = {}
    for at, (name, shape) in enumerate(shapes.items()):
        mean = next((mean for ending, mean in means.items() if name.endswith(ending)), 0.0)
        tensors[name] = noise[at : at + math.prod(shape)].view(shape) + mean
    save_file(tensors, folder / "model.safetensors")


def write_tokenizer(folder: Path, size: int) -> None:
    """The bytes, then made-up words. Every id has a token, since the server treats ids past the last as padding."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
