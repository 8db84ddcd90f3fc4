"""Turns a tiny checkpoint into a quantized one, and its decoded weights into another for transformers."""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.engine.models.driving import edit_json, plan_line, run, serve, transformers_model, worst_error

# Groups of 128 fit only some of these widths.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
LINEAR = re.compile(r"(_proj|\.w\d)\.weight$")


def quantize_folder(folder, settings, quantize, chosen=LINEAR):
    """`quantize(weight, name)` gives the tensors that take its place, by their endings, and what they decode to.

    Returns the folder for transformers.
    """
    exact = shutil.copytree(folder, folder.with_name(f"{folder.name}-decoded"))
    stored = load_file(exact / "model.safetensors")
    decoded = {name: tensor.float().clone() for name, tensor in stored.items()}
    for name in filter(chosen.search, sorted(stored)):
        parts, decoded[name] = quantize(stored.pop(name), name)
        stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
    for place, tensors in (folder, stored), (exact, decoded):
        whole = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
        save_file(whole, place / "new.safetensors", {"format": "pt"})
    for place in folder, exact:
        (place / "new.safetensors").replace(place / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=settings)
    return exact


def assert_true_odds(folder, exact, kind):
    engine = serve(folder)
    assert plan_line(engine, "Model path") == "tuned"
    assert re.search(rf"{kind} \d+%", plan_line(engine, "Weights"))
    assert worst_error(run(engine), transformers_model(exact)) < 1e-4
    return engine


def edit_tensors(folder, change, file="model.safetensors"):
    tensors = {name: torch.clone(it) for name, it in load_file(folder / file).items()}
    change(tensors)
    save_file({name: it.contiguous() for name, it in tensors.items()}, folder / file, {"format": "pt"})
