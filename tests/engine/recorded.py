"""Prints digests of a seeded reply and a scored text, for each setting whose bits are the same on every processor.

A real dense model runs in each setting, and a tiny one of each family that has kernels of its own in fp32. For
"encoders", the two digests are of embeddings and of a cross-encoder's logits.

usage: python -m tests.engine.recorded [NAME ...]
"""

import hashlib
import json
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.engine.models.published import write_published
from tests.tiny import write_tokenizer
from trueodds.engine import Engine, EngineConfig, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"fp32": {}, "int8": {"arithmetic": "int8"}, "int8-weights": {"quantization": "int8"}}
FAMILIES = ["Qwen3.5-35B-A3B, text", "gemma-4-26B-A4B", "gpt-oss-20b", "LFM2-1.2B"]
ENCODERS = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
NAMES = [*SETTINGS, *FAMILIES, "encoders"]
# Longer than one segment of attention.
SCORED = " ".join(f"{number} times {number} is {number * number}." for number in range(3, 26))
REPLY = SamplingParams(
    seed=11, max_tokens=16, temperature=0.9, top_p=0.97, min_p=0.001, logprobs=5, logprobs_detail=True, ignore_eos=True
)


def digest(entries):
    content = hashlib.sha256()
    for entry in entries:
        content.update(struct.pack("<iff", entry.token_id, entry.logprob, entry.entropy or 0))
        content.update(entry.top_ids.tobytes() + entry.top_logprobs.tobytes())
    return content.hexdigest()[:16]


def write_family(folder, name):
    """Its weights are made of integers, since torch's normal draws differ by processor."""
    write_tokenizer(write_published(folder, name))
    file, generator = folder / "model.safetensors", np.random.RandomState(0)
    tensors = {
        key: torch.from_numpy(generator.randint(-100, 100, tensor.shape) / (512 if tensor.ndim > 1 else 64))
        for key, tensor in sorted(load_file(file).items())
    }
    save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, file, {"format": "pt"})
    return str(folder)


def encoder_digests():
    engine = Engine(EngineConfig(ENCODERS[0], device="cpu", max_model_len=512))
    ids = engine.checkpoint.tokenizer([SCORED, SCORED * 2, "The old lighthouse"]).input_ids
    reranker = Engine(EngineConfig(ENCODERS[1], device="cpu"))
    own = (hashlib.sha256(np.stack(it.pool(ids)).tobytes()).hexdigest()[:16] for it in (engine, reranker))
    return dict(zip(("reply", "scored"), own, strict=True), fingerprint=engine.fingerprint)


def digests(name):
    if name == "encoders":
        return encoder_digests()
    with tempfile.TemporaryDirectory() as folder:
        model = MODEL if name in SETTINGS else write_family(Path(folder), name)
        engine = Engine(EngineConfig(model, device="cpu", kv_cache_memory=2**26, **SETTINGS.get(name, {})))
    encode = engine.checkpoint.tokenizer.encode
    [reply] = engine.generate([encode("The old lighthouse")], REPLY)
    [scored] = engine.generate([encode(SCORED)], SamplingParams(max_tokens=0, prompt_logprobs=2))
    assert len(scored.prompt_logprobs) > 256
    return {
        "reply": digest(reply.logprobs),
        "scored": digest(scored.prompt_logprobs),
        "fingerprint": engine.fingerprint,
    }


if __name__ == "__main__":
    print(json.dumps({name: digests(name) for name in sys.argv[1:] or NAMES}))
