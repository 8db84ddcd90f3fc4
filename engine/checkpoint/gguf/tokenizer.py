"""A GGUF file's vocabulary as a tokenizer, with its chat templates and its end tokens."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import PreTrainedTokenizerBase, generate_merges
from transformers.tokenization_utils_tokenizers import TokenizersBackend

from trueodds.engine.checkpoint.gguf.header import Header
from trueodds.engine.errors import StartupError


class _PreTokenizer(NamedTuple):
    split: str | None = None  # The name of transformers' pattern, or None for GPT-2's.
    digits: bool = False  # Each is cut off first.
    nfc: bool = False
    whole_words: bool = False  # A word that is a token takes no merges.
    bos: bool = False  # Unless the file says.


_LLAMA3, _QWEN2 = _PreTokenizer("llama3", whole_words=True, bos=True), _PreTokenizer("qwen2", nfc=True)
_PRE_TOKENIZERS: Mapping[str, _PreTokenizer] = {
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), _PreTokenizer()),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer(digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2"), _LLAMA3),
    "smaug-bpe": _LLAMA3._replace(bos=False),  # Llama 3's vocabulary, in SmolLM3 too.
    "dbrx": _PreTokenizer("llama3"),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN2),
    "qwen35": _PreTokenizer("qwen35", nfc=True),
    "tekken": _PreTokenizer("tekken", whole_words=True, bos=True),
    "gpt-4o": _PreTokenizer("gpt-4o", whole_words=True),
}
# A file lists only one of its model's end tokens, so llama.cpp knows the others by their text.
_ENDINGS = {
    *(
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|endoftext|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
    ),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
}
_OPENINGS = {"<start_of_turn>", "<|turn>"}  # Early Gemma files have these, and the endings, as ordinary tokens.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SPACE = "▁"


class Vocabulary:
    """Its methods raise whatever a damaged file leads to."""

    def __init__(self, header: Header) -> None:
        self._file, self._metadata = header.files[0], header.metadata
        self.tokens: list[str] = self._get("tokens", [])

    def eos_token_ids(self) -> set[int]:
        endings = _ENDINGS - {"<|end|>"} if "<|return|>" in self.tokens else _ENDINGS  # gpt-oss goes on after it.
        stated = {self._id(role) for role in ("eos", "eot", "eom")}
        return {index for index, token in enumerate(self.tokens) if token in endings or index in stated}

    def chat_template(self) -> str | dict[str, str] | None:
        default = self._metadata.get("tokenizer.chat_template")
        names = self._metadata.get("tokenizer.chat_templates", [])
        named = {name: self._metadata[f"tokenizer.chat_template.{name}"] for name in names}
        return named | ({"default": default} if default else {}) if named else default

    def share_unlike(self, other: PreTrainedTokenizerBase) -> float:
        """Of the tokens that it has too."""
        shared = [self.tokens[index] != token for token, index in other.get_vocab().items() if index < len(self.tokens)]
        return sum(shared) / max(1, len(shared))

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        if (model := self._get("model", "none")) in ("none", "no_vocab"):
            return None
        kinds = list(self._get("token_type", [TokenType.NORMAL] * len(self.tokens)))
        if not self.tokens or len(kinds) != len(self.tokens):
            raise ValueError(f"it has {len(self.tokens):,} tokens and {len(kinds):,} types of them")
        roles = {name: self._id(role) for name, role in _ROLES.items()}
        openings = (index for index, token in enumerate(self.tokens) if token in _OPENINGS)
        for index in {*self.eos_token_ids(), *openings, roles["bos_token"]}:
            if index is not None and kinds[index] == TokenType.NORMAL:
                kinds[index] = TokenType.CONTROL
        # A converter fills the logits' width with [PAD123].
        ids = {
            token: index
            for index, (token, kind) in enumerate(zip(self.tokens, kinds, strict=True))
            if kind != TokenType.UNUSED or not token.startswith("[PAD")
        }
        if model == "gpt2":
            backend, bos = self._byte_level(ids)
        elif model in ("llama", "gemma4"):
            backend, bos = self._sentencepiece(ids, kinds), True
        else:
            raise self._unknown("tokenizer", model)
        backend.add_tokens(self._added_tokens(kinds))
        # Gemma 4 needs BOS, and llama.cpp gives it one even where a file says otherwise.
        self._frame(backend, model == "gemma4" or self._get("add_bos_token", bos), self._get("add_eos_token", False))
        named = {name: self.tokens[index] for name, index in roles.items() if index is not None}
        return TokenizersBackend(tokenizer_object=backend, chat_template=self.chat_template(), **named)

    def _byte_level(self, ids: dict[str, int]) -> tuple[Tokenizer, bool]:
        """With whether a text begins with BOS, if the file does not say."""
        if (name := self._get("pre", None)) not in _PRE_TOKENIZERS:
            raise self._unknown("pre-tokenizer", name)
        rule, steps = _PRE_TOKENIZERS[name], list[Any]()
        backend = Tokenizer(models.BPE(ids, self._merges(), ignore_merges=rule.whole_words))
        if self._get("normalizer.nfc", rule.nfc):
            backend.normalizer = normalizers.NFC()
        if rule.digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        if rule.split:
            steps.append(pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS[rule.split]), "isolated"))
        bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not rule.split)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, bytes_]), decoders.ByteLevel()
        return backend, rule.bos

    def _sentencepiece(self, ids: dict[str, int], kinds: list[int]) -> Tokenizer:
        unknown = self._id("unknown")
        merges = self._merges() if self._get("model") == "gemma4" else self._merges_by_score(kinds)
        unk_token = None if unknown is None else self.tokens[unknown]
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))
        prefix = self._get("add_space_prefix", self._get("model") == "llama")
        spaces = normalizers.Replace(" ", _SPACE)
        # No file says so, but Mistral's from v0.3 on, which have this token, add the space only at a text's start.
        if prefix and "[INST]" in ids:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces]) if prefix else spaces
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefix))])
        return backend

    def _merges(self) -> list[tuple[str, str]]:
        merges = self._get("merges", None)
        if merges is None:
            raise ValueError("it has no key tokenizer.ggml.merges")
        return [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]

    def _merges_by_score(self, kinds: list[int]) -> list[tuple[str, str]]:
        """SentencePiece joins the pair that makes the best token. Without scores, the earliest is the best."""
        scores = self._get("scores", [0] * len(kinds))
        ids = {token: index for index, token in enumerate(self.tokens) if kinds[index] == TokenType.NORMAL}
        has_scores = len({scores[index] for index in ids.values()}) > 1
        merges: list[tuple[str, str]] = generate_merges(
            ids, {t: scores[i] if has_scores else -i for t, i in ids.items()}
        )
        return merges

    def _added_tokens(self, kinds: list[int]) -> list[AddedToken]:
        # No file says so, but Phi-3's own take the whitespace after them.
        phi3 = self._metadata["general.architecture"] == "phi3" and self._get("model") == "llama"
        plain = "<unk>", "<s>", "<|endoftext|>"
        return [
            AddedToken(
                token, normalized=False, special=kind != TokenType.USER_DEFINED, rstrip=phi3 and token not in plain
            )
            for token, kind in zip(self.tokens, kinds, strict=True)
            if kind in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]

    def _frame(self, backend: Tokenizer, bos: bool, eos: bool) -> None:
        ids = {role: self._id(role) for role, wanted in (("bos", bos), ("eos", eos)) if wanted}
        tokens = [{"id": role, "ids": [it], "tokens": [self.tokens[it]]} for role, it in ids.items() if it is not None]
        template = [part for part in ("bos", "$A", "eos") if part == "$A" or ids.get(part) is not None]
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=tokens)

    def _id(self, role: str) -> int | None:
        """llama.cpp writes 2**32 - 1 for none."""
        index: int | None = self._get(f"{role}_token_id", None)
        return index if index is not None and 0 <= index < len(self.tokens) else None

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{name}", default)

    def _unknown(self, what: str, name: str | None) -> StartupError:
        problem = f"has the {what} {name!r}, which is not known" if name else f"does not name its {what}"
        return StartupError(f"{self._file} {problem}.")
