"""A folder of new weights for a model that is being served. It is read as data only: no pickle, and no code."""

from dataclasses import replace
from pathlib import Path

from trueodds.engine.checkpoint.checkpoint import Checkpoint, open_weights
from trueodds.engine.checkpoint.failures import Unsupported
from trueodds.engine.checkpoint.live_files import LiveFiles
from trueodds.engine.checkpoint.settings import read_config
from trueodds.engine.checkpoint.weights import WEIGHT_NAMES, Weights, weight_files
from trueodds.ops.quantized import as_floats

_SAFETENSORS = WEIGHT_NAMES[0]


def open_update(served: Checkpoint, path: str | Path, files: LiveFiles) -> Checkpoint:
    """With the served tokenizer, and the served config if it has none. Raises Unsupported or StartupError."""
    folder = files.folder(path)
    files.admit(folder / name for name in ("config.json", _SAFETENSORS, f"{_SAFETENSORS}.index.json"))
    shards = weight_files(folder, (_SAFETENSORS,))
    if not shards or any(shard.suffix != ".safetensors" for shard in shards):
        raise Unsupported(f"it must have {_SAFETENSORS}, or safetensors shards and their index")
    files.admit(shards)
    config = read_config(folder, trust_remote_code=False) if (folder / "config.json").is_file() else served.config
    weights = open_weights(folder, config, "pread")
    _check_written(weights)
    return replace(served, name=str(folder), path=folder, files=shards, config=config, weights=weights)


def _check_written(weights: Weights) -> None:
    """A writer may set a file's length first. Its end is then zeros, where a trained matrix has hardly any."""
    matrices = (it for it in weights.tensors.values() if len(it.shape) > 1 and not it.kind)
    for file, last in {it.file: it for it in matrices}.items():
        if not as_floats(last.read())[-(last.shape[0] // 2 + 1) :].any():
            raise Unsupported(f"{file.name} looks half-written: its last matrix, {last.name}, ends in zeros")
