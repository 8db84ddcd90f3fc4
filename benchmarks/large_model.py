"""A random model of Llama-3.2-1B's shape: the memory that loading it takes, and how fast one stream decodes."""

import math
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from transformers import LlamaConfig

from benchmarks.limits import measure_machine
from benchmarks.random_model import write_weights
from benchmarks.report import figure, table
from trueodds.engine import Engine, EngineConfig, SamplingParams
from trueodds.engine.request import requests_for

VOCABULARY, HIDDEN, MLP, KEYS, LAYERS = 128256, 2048, 8192, 512, 16
_LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}
_SHAPES = {
    "embed_tokens": (VOCABULARY, HIDDEN),
    "norm": (HIDDEN,),
    **{f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in _LAYER.items()},
}
WEIGHT_BYTES = 2 * sum(math.prod(shape) for shape in _SHAPES.values())
_STEPS = 64


def measure() -> str:
    """Needs Linux, 2.5 GB of temporary disk and 4 GB of memory."""
    with tempfile.TemporaryDirectory() as folder:
        _write(Path(folder))
        # A fresh process, so that the peak is that of loading and nothing else.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak, rate, limit = pool.submit(_load_and_decode, folder).result()
    head = ["", "Weights, MB", "Peak memory, MB", "Peak / weights", "Load, s", "Tokens/s", "Limit", "Share"]
    memory = [figure(WEIGHT_BYTES / 1e6), figure(peak / 1e6), f"{peak / WEIGHT_BYTES:.2f}"]
    speed = [figure(seconds), figure(rate), figure(limit), f"{rate / limit:.0%}"]
    return table(head, [["Llama-3.2-1B's shape, bf16", *memory, *speed]])


def _write(folder: Path) -> None:
    scaling = {
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    fields = {
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **scaling},
        "tie_word_embeddings": True,
    }
    LlamaConfig.from_dict(fields).save_pretrained(folder)
    shapes = {f"model.{name}.weight": shape for name, shape in _SHAPES.items()}
    write_weights(folder, shapes, means={"norm.weight": 1.0})


def _load_and_decode(folder: str) -> tuple[float, int, float, float]:
    """Seconds to load; the whole process's peak bytes; tokens a second; and the most that the bandwidth allows."""
    started = time.perf_counter()
    engine = Engine(EngineConfig(folder, device="cpu", speculation=False))
    seconds = time.perf_counter() - started
    # getrusage's peak would include the parent's.
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    engine.add(
        engine.prepare(requests_for([range(100, 132)], SamplingParams(max_tokens=_STEPS + 1, ignore_eos=True, seed=0)))
    )
    engine.step()
    steps = []
    for _ in range(_STEPS):
        started = time.perf_counter()
        [(_, event)] = engine.step()
        steps.append(time.perf_counter() - started)
        if event.error:
            raise RuntimeError(event.error)
    return seconds, peak, 1 / median(steps), measure_machine().read_gbps * 1e9 / WEIGHT_BYTES
