"""A checkpoint's JSON files. People edit these by hand, so what transformers would misread in silence is refused."""

import json
import math
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig

from trueodds.engine.checkpoint.failures import explained
from trueodds.engine.errors import StartupError


def read_json(file: Path, *, for_transformers: bool = False) -> object:
    """One that transformers reads too must be in the only encoding that it takes."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for name, value in pairs:
            if (first := fields.setdefault(name, value)) is not value and first != value:
                raise StartupError(f"{file} gives {name!r} twice, with different values. Keep one.")
        return fields

    with explained(f"{file} is not valid JSON" + " in UTF-8 without a byte-order mark" * for_transformers):
        data = file.read_bytes()
        return json.loads(data.decode() if for_transformers else data, object_pairs_hook=unique)


def read_object(file: Path, *, for_transformers: bool = False) -> dict[str, Any]:
    """Empty if there is no such file."""
    content = read_json(file, for_transformers=for_transformers) if file.is_file() else {}
    if not isinstance(content, dict):
        raise StartupError(f"{file} must hold a JSON object.")
    return content


def read_config(folder: Path, trust_remote_code: bool) -> PreTrainedConfig:
    file = folder / "config.json"
    if not file.is_file():
        raise StartupError(
            f"{folder} has no config.json. Give a whole model, not an adapter; for GGUF, the file or REPO:Q4_K_M."
        )
    stated = read_object(file, for_transformers=True)
    with explained(f"Cannot use {file}"):
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        check_rope(stated.get("text_config") or stated, config.get_text_config(decoder=True), file)
    return config


def quantization_settings(config: PreTrainedConfig) -> Any:
    """Its `quantization_config`, or None."""
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def stated_eos_ids(folder: Path) -> frozenset[int]:
    """From the first place that states any. A config class's default does not count."""
    for file in (folder / "generation_config.json", folder / "config.json"):
        fields = read_object(file)
        for part in (fields, fields.get("text_config") or {}):
            if (value := part.get("eos_token_id")) not in (None, []):
                ids = value if isinstance(value, list) else [value]
                if any(type(token) is not int for token in ids):
                    raise StartupError(f"eos_token_id in {file} must be an integer or a list of them, not {value!r}.")
                return frozenset(ids)
    return frozenset()


def rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One for the whole model, one for each type of layer, or none."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested = [value for value in parameters.values() if isinstance(value, dict)]
    return nested or ([parameters] if parameters else [])


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE turns all of a sequence's positions by other angles, the earlier ones too."""
    ropes = [rope for rope in rope_settings(config) if rope.get("rope_type") == "longrope"]
    return min((int(rope["original_max_position_embeddings"]) for rope in ropes), default=None)


def check_rope(stated: dict[str, Any], config: PreTrainedConfig, file: Path) -> None:
    for rope in rope_settings(config):
        for name in ("rope_theta", "factor", "original_max_position_embeddings"):
            if (value := rope.get(name)) is not None and not (type(value) in (int, float) and 0 < value < math.inf):
                raise StartupError(f"The rope's {name} in {file} must be a positive number, not {value!r}.")
    # Model cards say to add `rope_scaling`. In a newer file it would replace `rope_parameters`, the base included.
    scaling, parameters = stated.get("rope_scaling"), stated.get("rope_parameters") or {}
    if scaling and "rope_theta" in parameters and "rope_theta" not in stated | scaling:
        raise StartupError(f"{file} has both rope_scaling and rope_parameters. Move the scaling into rope_parameters.")
