"""Sampling defaults from the model's generation_config.json."""

from collections.abc import Mapping
from typing import Any

from trueodds.engine import SamplingParams, StartupError
from trueodds.server.encoding import Json

# transformers' names, and ours.
_FIELDS = {
    "temperature": "temperature",
    "min_p": "min_p",
    "top_k": "top_k",
    "top_p": "top_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def model_defaults(generation_config: Mapping[str, Any]) -> Json:
    defaults = {ours: value for name, ours in _FIELDS.items() if (value := generation_config.get(name)) is not None}
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except (ValueError, TypeError) as error:
        raise StartupError(
            f"--generation-config auto cannot use the model's generation_config.json: {error}"
        ) from error
    return defaults
