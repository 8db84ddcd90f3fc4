"""Everything about a model that is known before its weights are loaded."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from trueodds.engine.checkpoint.failures import Unsupported, advising, explained
from trueodds.engine.checkpoint.hub import fetch_modules, fetch_weights, find_model, find_tokenizer, small_files
from trueodds.engine.checkpoint.pooling import Pooling
from trueodds.engine.checkpoint.quantized.methods import decoded
from trueodds.engine.checkpoint.settings import (
    quantization_settings,
    read_config,
    read_object,
    rope_settings,
    rope_switch,
    stated_eos_ids,
)
from trueodds.engine.checkpoint.task import gguf_pooling, may_pool, read_pooling
from trueodds.engine.checkpoint.tokenizer import fold_case, read_tokenizer
from trueodds.engine.checkpoint.weights import Backend, Weights, weight_files
from trueodds.engine.config import Task
from trueodds.engine.errors import StartupError

logger = logging.getLogger("trueodds.engine")

_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length", "context_length", "max_target_positions")
_UNSTATED_CONTEXT = 2048  # For models with no table of positions, such as BLOOM and Mamba.
_LIKE_ROBERTA = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert", "mpnet", "longformer"),
    *("data2vec-text", "ibert", "luke", "xmod"),
}
_NAME_A_TOKENIZER = "With EngineConfig.tokenizer, name a folder or a hub model that has this model's tokenizer.json."


@dataclass(frozen=True, eq=False)
class Checkpoint:
    name: str
    path: Path  # A folder, or a GGUF file.
    files: list[Path]  # All that it is read from.
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase | None
    generation_config: dict[str, Any]
    stated_eos_ids: frozenset[int]
    weights: Weights
    trust_remote_code: bool
    pooling: Pooling | None  # None if it generates.

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None = None,
        trust_remote_code: bool = False,
        tokenizer: str | None = None,
        task: Task = "auto",
        vet: Callable[["Checkpoint"], object] = lambda checkpoint: None,
    ) -> "Checkpoint":
        """Takes a path or a hub name, and downloads what is missing. `tokenizer` names another for that part.

        `vet` may refuse it by raising. It sees a folder without its weights, which are fetched only afterwards.
        """
        with advising(_NAME_A_TOKENIZER):
            other = None if tokenizer is None else find_tokenizer(tokenizer, with_code=trust_remote_code)
        path = find_model(model, revision, with_code=trust_remote_code)
        opened = (_open_folder if path.is_dir() else _open_gguf)(model, path, trust_remote_code, other, task)
        vet(opened)
        files = [*(small_files(other, with_code=trust_remote_code) if other else ()), *opened.files]
        if opened.is_gguf:
            return replace(opened, files=files)
        fetch_weights(model, path)
        return replace(opened, files=files + weight_files(path), weights=open_weights(path, opened.config, "mmap"))

    def require_tokenizer(self) -> PreTrainedTokenizerBase:
        """For whoever reads or writes text. Raises StartupError unless it has one of the `tokenizers` library."""
        if self.tokenizer is None or not hasattr(self.tokenizer, "backend_tokenizer"):
            lacking = "no tokenizer" if self.tokenizer is None else "a tokenizer that cannot be made a tokenizer.json"
            raise StartupError(f"{self.name} has {lacking}. {_NAME_A_TOKENIZER}")
        return self.tokenizer

    @property
    def task(self) -> Task:
        """Never "auto"."""
        return "generate" if self.pooling is None else "classify" if self.pooling.labels else "embed"

    @property
    def predicts_tokens(self) -> bool:
        """Whether its head is a language model's."""
        return self.pooling is None or bool(self.pooling.answers)

    @property
    def sample_ids(self) -> list[int]:
        """An input that any model takes, with the tokens that it expects around a text."""
        return (self.tokenizer and self.tokenizer.encode("a")) or [0]

    @property
    def folder(self) -> Path:
        return self.path.parent if self.is_gguf else self.path

    @property
    def is_gguf(self) -> bool:
        return self.path.is_file()

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Only those that the model has a logit for."""
        own = None if self.tokenizer is None else self.tokenizer.eos_token_id
        width = getattr(self.text_config, "vocab_size", None) or math.inf
        return frozenset(token for token in (*self.stated_eos_ids, own) if token is not None and 0 <= token < width)

    @cached_property
    def token_limit(self) -> int | None:
        """Ids from here up are padding. It may exceed the logits' width."""
        return None if self.tokenizer is None else max(self.tokenizer.get_vocab().values()) + 1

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
        return int(max(lengths)) - (0 if self.padding_position is None else self.padding_position + 1)

    @property
    def padding_position(self) -> int | None:
        """RoBERTa and its like give the padding token its id as its position, and count the others' from after it."""
        return self.config.pad_token_id if self.config.model_type in _LIKE_ROBERTA else None

    @property
    def default_positions(self) -> int:
        """The context unless one is asked for. It ends at LongRoPE's switch, past which the model runs unbatched.

        For a model that pools, it is where sentence-transformers would cut a text.
        """
        trained = (self.pooling.max_length or getattr(self.tokenizer, "model_max_length", 0)) if self.pooling else 0
        return int(min(filter(None, (self.max_positions, rope_switch(self.text_config), trained))))


def open_weights(folder: Path, config: PreTrainedConfig, backend: Backend) -> Weights:
    weights = Weights.open(folder, backend)
    if settings := quantization_settings(config):
        with explained(f"Cannot use the quantization_config in {folder / 'config.json'}"):
            try:
                weights = decoded(weights, settings)
            except Unsupported as error:
                weights = replace(weights, undecoded=str(error))
    return weights


def _open_folder(
    name: str, folder: Path, trust_remote_code: bool, other_tokenizer: Path | None, task: Task
) -> Checkpoint:
    """Without its weights."""
    if may_pool(config := read_config(folder, trust_remote_code), task):
        fetch_modules(name, folder)
    pooling = read_pooling(folder, config, task)
    generation, eos = read_object(folder / "generation_config.json"), stated_eos_ids(folder)
    with advising(_NAME_A_TOKENIZER):
        read = _read_other if other_tokenizer else read_tokenizer
        tokenizer = read(other_tokenizer or folder, config, trust_remote_code)
    if tokenizer is not None and pooling and pooling.lower_case:
        fold_case(tokenizer)
    files = [*small_files(folder, with_code=trust_remote_code), *(pooling.files if pooling else ())]
    return Checkpoint(name, folder, files, config, tokenizer, generation, eos, Weights({}), trust_remote_code, pooling)


def _open_gguf(name: str, file: Path, trust_remote_code: bool, other_tokenizer: Path | None, task: Task) -> Checkpoint:
    # Imported here, so that other starts do not pay for it.
    from trueodds.engine.checkpoint.gguf import config as settings
    from trueodds.engine.checkpoint.gguf.header import Header
    from trueodds.engine.checkpoint.gguf.tensors import read_weights
    from trueodds.engine.checkpoint.gguf.tokenizer import Vocabulary

    header, tokenizer = Header.read(file), None
    with explained(f"Cannot serve {file}"):
        config, vocabulary = settings.read_config(header), Vocabulary(header)
        weights, eos = read_weights(header, config), frozenset(vocabulary.eos_token_ids())
    with advising(_NAME_A_TOKENIZER), explained(f"Cannot use the tokenizer in {file}"):
        if other_tokenizer is None:
            tokenizer = vocabulary.tokenizer()
        else:
            tokenizer = _read_other(other_tokenizer, config, trust_remote_code)
            tokenizer.chat_template = tokenizer.chat_template or vocabulary.chat_template()
            if (share := vocabulary.share_unlike(tokenizer)) > 0.05:
                logger.warning(
                    "%s spells %.0f%% of the ids otherwise than %s does.", other_tokenizer, 100 * share, file
                )
    generation, pooling = settings.generation_config(header), gguf_pooling(file, header.metadata, task)
    return Checkpoint(name, file, header.files, config, tokenizer, generation, eos, weights, trust_remote_code, pooling)


def _read_other(folder: Path, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    if (tokenizer := read_tokenizer(folder, config, trust_remote_code)) is None:
        raise StartupError(f"{folder} has no tokenizer, but for its special tokens.")
    return tokenizer
