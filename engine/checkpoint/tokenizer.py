"""A checkpoint's tokenizer and chat template, checked against its tokenizer.json."""

import logging
from pathlib import Path

from tokenizers import Tokenizer, normalizers
from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.tokenization_auto import AutoTokenizer
from transformers.tokenization_utils_base import PreTrainedTokenizerBase
from transformers.tokenization_utils_tokenizers import TokenizersBackend

from trueodds.engine.checkpoint.failures import explained
from trueodds.engine.checkpoint.hub import has_tokenizer
from trueodds.engine.checkpoint.settings import read_object
from trueodds.engine.errors import StartupError

logger = logging.getLogger("trueodds.engine")

# What pre-tokenizers and normalizers disagree about: gaps, case, contractions, digits, accents and other scripts.
_PROBE = (
    "Hello, world! It's 12345.67 km,  isn't it? I'LL see: camelCase snake_case path/to/file.\n\n"
    "def f(x):\r\n\treturn x**2    # 2026\n    naïve cafe\u0301 ﬁ Привет 你好，世界。こんにちは नमस्ते 🦊 end"
    "\n\n 1.   23\n\n4\t\t5   (a)  \n  b"
)


def read_tokenizer(folder: Path, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase | None:
    """None if the folder has no vocabulary."""
    tokenizer = _load(folder, config, trust_remote_code) if has_tokenizer(folder) else None
    return None if tokenizer is None or _is_empty(tokenizer) else tokenizer


def fold_case(tokenizer: PreTrainedTokenizerBase) -> None:
    """From now on it reads every text in lower case."""
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def _load(folder: Path, config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    settings = read_object(folder / "tokenizer_config.json", for_transformers=True)
    try:
        with explained(f"Cannot load the tokenizer in {folder}"):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code
            )
            if _misreads(tokenizer, folder / "tokenizer.json", settings.get("add_prefix_space") is not None):
                message = "transformers' %s disagrees with the model's tokenizer.json, so that file is used as it is."
                logger.info(message, type(tokenizer).__name__)
                # Only its class may know these two. Without the first, a BERT pair would lose its token types.
                kept = {name: getattr(tokenizer, name) for name in ("model_input_names", "truncation_side")}
                tokenizer = TokenizersBackend.from_pretrained(folder, **kept)
    except StartupError:
        for file in sorted(folder.glob("*.json")):
            read_object(file, for_transformers=True)  # Names the file, if the cause is a damaged one.
        raise
    if not tokenizer.chat_template and (file := folder / "chat_template.json").is_file():
        tokenizer.chat_template = _read_template(file)
    return tokenizer


def _is_empty(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Where transformers finds no vocabulary, it makes one of the special tokens and up to two more, and saves it."""
    most = 2 + sum(token.special for token in tokenizer.added_tokens_decoder.values())
    return tokenizer.vocab_size <= most and len(tokenizer) <= most  # The first is the quicker to count.


def _misreads(tokenizer: PreTrainedTokenizerBase, file: Path, prefix_is_stated: bool) -> bool:
    """transformers' model classes take only the vocabulary from the file, and assume the rest from their own name.

    The model's own code outranks the file, and so does a stated `add_prefix_space`, which decides the first word.
    """
    rebuilt = type(tokenizer).__module__.startswith("transformers.models.")
    if not rebuilt or not isinstance(tokenizer, TokenizersBackend) or not file.is_file():
        return False

    def reading(backend: Tokenizer) -> tuple[list[int], str]:
        backend.no_truncation()
        backend.no_padding()
        first, whole = (backend.encode(text, add_special_tokens=False).ids for text in ("a", f"a {_PROBE}"))
        return whole[len(first) * prefix_is_stated :], backend.decode(whole).lstrip()

    return reading(tokenizer.backend_tokenizer) != reading(Tokenizer.from_file(str(file)))


def _read_template(file: Path) -> str:
    """transformers reads this file only for a multimodal model's processor."""
    match read_object(file):
        case {"chat_template": str(template)}:
            return template
    raise StartupError(f'{file} must hold {{"chat_template": "..."}}, with the template as a string.')
