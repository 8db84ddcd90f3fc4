"""LoRA adapters as PEFT saves them."""

import json
import math

import torch
from safetensors.torch import load_file, save_file


def peft_adapter(model, folder, seed=0, **fields):
    """Saves a trained-looking adapter for transformers' `model`, and returns PEFT's model with it."""
    from peft import LoraConfig, get_peft_model  # Takes seconds.

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear"} | fields)).eval()
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def write_adapter(folder, base, seed=0, rank=4, **fields):
    """The same kind of folder, for every projection of the Llama in `base`, without PEFT."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in load_file(f"{base}/model.safetensors").items():
        if name.endswith("_proj.weight"):
            (outputs, inputs), module = weight.shape, f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / math.sqrt(inputs)
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator) / 10
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "bias": "none"} | fields
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
