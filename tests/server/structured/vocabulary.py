"""Small tokenizers that hold markers in the ways that real ones do, and walks through a grammar's masks."""

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend

from trueodds.server.text.vocabulary import Vocabulary

ENDINGS = [0, 1]
PADDING = 37
# Mistral and Llama 3 have special tokens. Qwen's are added but not special.
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
ADDED = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# Tokens that cross the seams between a grammar's parts.
_MERGES = [("{", '"'), ('"', "}"), ("}", "}"), (">", "Ċ"), ("}", "Ċ"), ("Ċ", "Ċ"), ("Ġ", "Ġ"), ("}", "]"), ("[", "{")]


def small_tokenizer(marker_tokens):
    tokens = ["<|eos|>", "<|turn|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, _MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(tokens[:2])
    if marker_tokens:
        backend.add_special_tokens(SPECIAL)
        backend.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    return TokenizersBackend(tokenizer_object=backend, eos_token=tokens[0], chat_template="")


def described(tokenizer):
    """What a grammar compiler takes of a tokenizer."""
    backend = tokenizer.backend_tokenizer
    return backend, Vocabulary(backend, len(tokenizer) + PADDING).bytes_of


def allowed(matcher, width):
    """The ids that may come next."""
    mask = np.empty(-(-width // 32), np.int32)
    matcher.fill_mask(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def matches(grammar, tokenizer, text):
    matcher, width = grammar.start(), len(tokenizer) + PADDING
    for token in [*tokenizer.encode(text, add_special_tokens=False), ENDINGS[0]]:
        if token not in allowed(matcher, width):
            return False
        matcher.accept(token)
    return True
