"""Everything about a model that is known before its weights are loaded."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from trueodds.engine.checkpoint.hub import find_folder, has_tokenizer, small_files
from trueodds.engine.checkpoint.settings import read_config, read_object, rope_settings, rope_switch, stated_eos_ids
from trueodds.engine.checkpoint.tokenizer import read_tokenizer
from trueodds.engine.checkpoint.weights import Weights, weight_files

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length", "max_target_positions")
_UNSTATED_CONTEXT = 2048  # For models with no table of positions, such as BLOOM and Mamba.


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    folder: Path
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    generation_config: dict[str, Any]
    eos_token_ids: frozenset[int]  # Only those that the model has a logit for.
    token_limit: int | None  # Ids from here up are padding. It may exceed the logits' width.
    weights: Weights
    trust_remote_code: bool

    @classmethod
    def open(cls, model: str, revision: str | None = None, trust_remote_code: bool = False) -> "Checkpoint":
        """Takes a folder or a hub name, and downloads what is missing."""
        folder = find_folder(
            model, revision, with_code=trust_remote_code, vet=lambda found: read_config(found, trust_remote_code)
        )
        config = read_config(folder, trust_remote_code)
        weights = Weights.open(folder)
        generation = read_object(folder / "generation_config.json")
        tokenizer = read_tokenizer(folder, config, trust_remote_code) if has_tokenizer(folder) else None
        eos, limit = stated_eos_ids(folder), None
        if tokenizer is not None:
            limit = max(tokenizer.get_vocab().values()) + 1
            eos |= {tokenizer.eos_token_id} - {None}
        width = getattr(config.get_text_config(decoder=True), "vocab_size", None) or math.inf
        eos = frozenset(token for token in eos if 0 <= token < width)
        return cls(model, folder, config, tokenizer, generation, eos, limit, weights, trust_remote_code)

    @property
    def files(self) -> list[Path]:
        return [*small_files(self.folder, with_code=self.trust_remote_code), *weight_files(self.folder)]

    @property
    def text_config(self) -> PreTrainedConfig:
        """The language model's part of a multimodal config; otherwise the config itself."""
        return self.config.get_text_config(decoder=True)

    @property
    def max_positions(self) -> int:
        stated = (getattr(self.text_config, field, None) for field in _CONTEXT_FIELDS)
        lengths = [next((length for length in stated if length and length > 0), _UNSTATED_CONTEXT)]
        # Qwen's model cards turn YaRN on without raising max_position_embeddings.
        for rope in rope_settings(self.text_config):
            if rope.get("rope_type") == "yarn" and rope.get("factor"):
                lengths.append(rope["original_max_position_embeddings"] * rope["factor"])
        return int(max(lengths))

    @property
    def default_positions(self) -> int:
        """The context unless one is asked for. It ends at LongRoPE's switch, past which the model runs unbatched."""
        return min(self.max_positions, rope_switch(self.text_config) or self.max_positions)
