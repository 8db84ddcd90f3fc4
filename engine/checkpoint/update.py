"""A folder of new weights for a model that is being served. It is read as data only: no pickle, and no code."""

import logging
from dataclasses import replace
from pathlib import Path

from trueodds.engine.checkpoint.checkpoint import Checkpoint, open_weights
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.live_files import LiveFiles
from trueodds.engine.checkpoint.settings import read_config, stated_eos_ids
from trueodds.engine.checkpoint.weights import WEIGHT_NAMES, Weights, weight_files
from trueodds.ops.quantized import as_floats

logger = logging.getLogger("trueodds.engine")

_SAFETENSORS = WEIGHT_NAMES[0]


def open_update(served: Checkpoint, path: str | Path, files: LiveFiles) -> Checkpoint:
    """With the served tokenizer, and the served config if it has none. Raises Unsupported or StartupError."""
    folder = files.folder(path)
    files.admit(
        folder / name for name in ("config.json", "generation_config.json", _SAFETENSORS, f"{_SAFETENSORS}.index.json")
    )
    shards = weight_files(folder, (_SAFETENSORS,))
    if not shards or any(shard.suffix != ".safetensors" for shard in shards):
        raise Unsupported(f"it must have {_SAFETENSORS}, or safetensors shards and their index")
    files.admit(shards)
    config = read_config(folder, trust_remote_code=False) if (folder / "config.json").is_file() else served.config
    weights = open_weights(folder, config, "pread")
    _check_written(weights)
    if others := sorted(stated_eos_ids(folder) - served.eos_token_ids):
        logger.warning("%s also ends replies at the ids %s, which takes a restart, or stop_token_ids.", folder, others)
    return replace(served, name=str(folder), path=folder, files=shards, config=config, weights=weights)


def _check_written(weights: Weights) -> None:
    """A writer may set a file's length first. Its end is then zeros, which of trained tensors only a bias may be."""
    trained = (it for it in weights.tensors.values() if not (it.kind or it.name.endswith("bias")))
    for file, last in {it.file: it for it in trained}.items():
        values = as_floats(last.read()).flatten()
        if not values[len(values) // 2 :].any():
            raise Unsupported(f"{file.name} looks half-written: its last tensor, {last.name}, ends in zeros")
