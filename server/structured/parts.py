"""The parts of a grammar, as llguidance takes them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

# One entry of llguidance's "grammars" list. A Lark part refers to another by its name, as `@name`.
GrammarPart = dict[str, Any]

# These replace whatever a schema says under "x-guidance", where it could switch checks off.
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_SPACED = {"whitespace_pattern": r"[ \t\n\r]{1,8}"}  # Unbounded, a model can stall in a gap until max_tokens.
_TIGHT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Where only one text can follow, llguidance would allow only its usual tokenization. That is not the grammar's mask,
# and it fails when the text spells a special token or another mask bans the usual token.
_TOP = '%llguidance {"no_forcing": true}\nstart: @output'


class Refused(ValueError):
    """The grammar cannot be used; the message says why."""


def json_part(schema: Mapping[str, Any], *, tight: bool = False) -> GrammarPart:
    """A `tight` one skips no whitespace, so it can stand where markup tells whitespace from text."""
    return {"json_schema": {**schema, "x-guidance": _ESCAPES | (_TIGHT if tight else _SPACED)}}


def lark_part(text: str) -> GrammarPart:
    return {"lark_grammar": text}


def grammar_source(parts: Sequence[GrammarPart]) -> str:
    """What `GrammarCompiler.compile` takes. The first part is the one that the output must match."""
    first, *others = parts
    return json.dumps({"grammars": [lark_part(_TOP), {**first, "name": "output"}, *others]})


def objection_to(*parts: GrammarPart) -> str | None:
    """Why llguidance cannot compile them. It can be slow or crash, so it is for the trial's process alone."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar_source(parts))
    return messages[0].strip() if failed else None
