"""The grammar of a call's arguments where they are not plain JSON. Keys may come in any order.

Numbers go to llguidance's JSON compiler. So does any schema that is beyond this one, since every notation reads JSON.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from trueodds.server.encoding import Json
from trueodds.server.structured.any_order import any_order
from trueodds.server.structured.formats import GAP, JSON, CallFormat, Fields
from trueodds.server.structured.lark import SPACE, Lark, either, lark_string
from trueodds.server.structured.parts import Refused, json_part
from trueodds.server.structured.schemas.alternatives import Alternatives, Tangled, member
from trueodds.server.structured.schemas.pointers import within
from trueodds.server.structured.schemas.strings import string_conditions
from trueodds.server.structured.schemas.unquoted import ParameterTypes, ValueType
from trueodds.server.structured.values import GOES_ON, LITERALS, NUMBER

# From a key, or None for those that are not listed, and the key's terminal and schema, to the member's expression.
_Member = Callable[[str | None, str, Any], str | None]

_BEYOND = {"patternProperties", "minProperties", "maxProperties", "prefixItems", "enum", "allOf"}
_INDENT = r"/[ \n]{1,8}/?"
_BARE_WORD = r"""[^\s\x00-\x1f,:(){}\[\]<"']+"""
_BARE_KEY = f"{_BARE_WORD}( {_BARE_WORD})*"
_HEX = "[0-9a-fA-F]"
_ESCAPE = (
    rf"\\([^uxU]|x{_HEX}{{2}}|U000[1-9a-fA-F]{_HEX}{{4}}|u([0-9a-ce-fA-CE-F]{_HEX}|[dD][0-7]){_HEX}{{2}}"
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
# How a value of each type begins, where it could be taken for a string without quotes.
_WHOLE = r"([\n<](?s:.*))?"
_LOOKS = {
    "null": f"/(null|None){_WHOLE}/",
    "boolean": f"/([tT]rue|[fF]alse){_WHOLE}/",
    "integer": f"/{NUMBER}{_WHOLE}/",
    "number": f"/{NUMBER}{_WHOLE}/",
    "array": r"/\[(?s:.*)/",
    "object": r"/\{(?s:.*)/",
}


class ValueGrammar:
    """For one tool. Its methods return Lark expressions, or None where no value fits."""

    def __init__(self, lark: Lark, call_format: CallFormat, parameters: Json, types: ParameterTypes) -> None:
        self._lark, self._root, self._types = lark, parameters, types
        self._fields, self._notation = call_format.fields, call_format.notation or JSON
        self._alternatives = Alternatives(parameters)
        self._rules: dict[str, str | None] = {}

    def arguments(self) -> str:
        """Raises Refused."""
        try:
            found = self._value(self._root) if self._fields is None else self._each_field(self._fields)
        except Tangled:
            raise Refused("this model's format for calls cannot spell how the schema combines others") from None
        if found is None:
            raise Refused("no arguments fit it")
        return found

    def _each_field(self, fields: Fields) -> str | None:
        options = []
        for plain in (plain for plain in self._alternatives.of(self._root) if plain["type"] == "object"):
            for keyword in plain.keys() & _BEYOND:
                raise Refused(f"this model's format for calls cannot enforce {keyword} on the arguments themselves")
            for key in (*plain.get("properties", ()), *plain.get("required", ())):
                if not re.fullmatch(f"{fields.key_character}+", key):
                    raise Refused(f"this model's format for calls cannot spell the key {key!r}")
            separator = self._lark.markup(fields.separator + GAP)
            options.append(self._members(plain, f"/{fields.key_character}+/", separator, self._field))
        return _any(options)

    def _field(self, key: str | None, name: str, schema: Any) -> str | None:
        lark, fields = self._lark, self._fields
        assert fields is not None
        if not fields.end:
            value = self._value(schema)
            return value and f"{lark.markup(fields.key, hole=name)} {value}"
        padding, free = fields.padding and lark_string(fields.padding), lark.text_without([fields.end])
        plains = self._alternatives.of(schema)
        texts = self._unquoted(key, plains, free)
        if schema in (True, {}) and not fields.typed_key:  # Whatever the parser makes of the text fits.
            texts, plains = [free], []
        others = _any([self._plain(plain) for plain in plains if plain["type"] != "string"])
        options = []
        if text := _any(texts):
            ended = lark.markup(fields.end, before=f"{text} {padding}")
            options.append(f"{lark.markup(fields.key, hole=name, after=padding)} {ended}")
        if others:
            begun = lark.markup(fields.typed_key or fields.key, hole=name, after=padding)
            options.append(f"{begun} {others} {lark.markup(fields.end, before=padding)}")
        return _any(options)

    def _unquoted(self, key: str | None, plains: list[Json], free: str) -> list[str]:
        """The strings that the parser will not take for another value."""
        strings = [plain for plain in plains if plain["type"] == "string" and _can_match(_conditions(plain))]
        if self._fields and self._fields.typed_key:
            return [self._text(plain, free) for plain in strings]
        read_as = self._types.get(key) or self._types.get(None, ValueType())
        unlike = [f"~{looks}" for kind, looks in _LOOKS.items() if kind in read_as.types]
        texts = [self._text(plain, free) for plain in strings if "enum" in plain]
        texts += [
            self._text(it, free, *unlike) for it in strings if "enum" not in it and _can_match(_conditions(it), unlike)
        ]
        # The parser knows a key's types in all the alternatives of the arguments together, and not in this one.
        others = {plain["type"] for plain in plains} - {"string"}
        foreign = read_as.words - {word for plain in strings for word in plain.get("enum", ())}
        if (strings and not (texts or others)) or (others and any(map(_looks_like_a_value, foreign))):
            raise Refused(f"this model's format for calls cannot tell a string from another value of {key}")
        return texts

    def _text(self, plain: Json, *more: str) -> str:
        return self._lark.terminal(" & ".join([*_conditions(plain), *more]))

    def _value(self, schema: Any) -> str | None:
        if (known := json.dumps(schema)) not in self._rules:
            name = self._rules[known] = self._lark.new_name()
            try:
                found = _any([self._plain(plain) for plain in self._alternatives.of(schema)])
            except Tangled:
                found = self._json(schema)
            self._lark.define(name, found or self._lark.terminal('"a" & "b"'))  # A rule inside it may refer to it.
            self._rules[known] = found and name
        return self._rules[known]

    def _plain(self, plain: Json) -> str | None:
        kind = plain["type"]
        if kind in ("null", "boolean"):
            values = [json.dumps(it) for it in plain.get("enum", [None] if kind == "null" else [True, False])]
            spellings = LITERALS.items() if self._notation != JSON else zip(values, values, strict=True)
            return self._lark.terminal(either(*(lark_string(word) for word, it in spellings if it in values)))
        if kind == "string":
            return self._string(plain) if _can_match(_conditions(plain)) else None
        if kind in ("number", "integer") or plain.keys() & _BEYOND or isinstance(plain.get("items"), list):
            return self._json(plain)
        return self._array(plain) if kind == "array" else self._object(plain)

    def _string(self, plain: Json) -> str:
        lark, fence = self._lark, self._notation.fence
        if fence:
            return f"{lark.markup(fence)} {lark.markup(fence, before=self._text(plain, lark.text_without([fence])))}"
        if not self._notation.python:
            return self._json(plain)
        if plain.keys() == {"type"}:
            return lark.terminal(" | ".join(rf"/{it}([^{it}\\]|{_ESCAPE}|{it}{GOES_ON})*{it}/" for it in "'\""))
        unescaped = self._text(plain, r"/[^'\\]*/")
        return either(lark.terminal(f'"\'" {unescaped} "\'"'), self._json(plain))

    def _array(self, plain: Json) -> str | None:
        least, most = int(plain.get("minItems", 0)), plain.get("maxItems")
        if most is not None and least > most:
            return None
        if most == 0 or (item := self._value(plain.get("items", True))) is None:
            return None if least else '"[" "]"'
        more = f'("," {_INDENT} {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}}'
        items = f"({item} {'' if most == 1 else more} {_INDENT})"
        return f'"[" {_INDENT} {items}{"" if least else "?"} "]"'

    def _object(self, plain: Json) -> str | None:
        def entry(key: str | None, name: str, schema: Any) -> str | None:
            value = self._value(schema)
            return value and f'{self._key(key, name)} ":" {SPACE} {value}'

        others = _BARE_KEY if self._notation.fence else r"""[^"'\\\x00-\x1f]*"""
        members = self._members(plain, f"/{others}/", f'"," {_INDENT}', entry)
        return members and f'"{{" {_INDENT} {members} {_INDENT} "}}"'

    def _key(self, key: str | None, name: str) -> str:
        if self._notation.fence:
            return name if key is None or re.fullmatch(_BARE_KEY, key) else self._string(_constant(key))
        if key is not None:
            spellings = [json.dumps(key, ensure_ascii=False), *([repr(key)] if self._notation.python else [])]
            return self._lark.terminal(either(*map(lark_string, spellings)))
        quotes = map(lark_string, "'\"" if self._notation.python else '"')
        return self._lark.terminal(" | ".join(f"{quote} {name} {quote}" for quote in quotes))

    def _members(self, plain: Json, other_keys: str, separator: str, entry: _Member) -> str | None:
        lark, required = self._lark, dict.fromkeys(plain.get("required", ()))
        keys = list(required | plain.get("properties", {}))
        others = lark.terminal(f"{other_keys} & ~{either(*map(lark_string, keys))}" if keys else other_keys)
        entries = [entry(key, lark_string(key), member(plain, key)) for key in keys]
        needed, optional = ([it for it in part if it] for part in (entries[: len(required)], entries[len(required) :]))
        if len(needed) < len(required):
            return None
        return any_order(lark, separator, needed, optional, entry(None, others, member(plain, None)))

    def _json(self, schema: Json) -> str:
        whole = within(self._root, schema) if '"$ref"' in json.dumps(schema) else schema
        return self._lark.part(json_part(whole, tight=True))


def _conditions(plain: Json) -> list[str]:
    return [*([either(*map(lark_string, plain["enum"]))] if "enum" in plain else []), *string_conditions(plain)]


def _can_match(conditions: list[str], exceptions: Sequence[str] = ()) -> bool:
    """A key whose value can be nothing would be a dead end."""
    if not conditions or len(conditions) + len(exceptions) == 1:
        return True
    question = f'start: CASE\nCASE: "no" | "y" ({" & ".join([*conditions, *exceptions])})'
    matcher = LLMatcher(LLTokenizer("byte"), question, log_level=0)
    return matcher.validate_tokens([ord("y")]) == 1 or matcher.is_error()


def _looks_like_a_value(word: str) -> bool:
    return word in LITERALS or re.fullmatch(rf"{NUMBER}|[\[{{].*", word, re.DOTALL) is not None


def _constant(text: str) -> Json:
    return {"type": "string", "enum": [text]}


def _any(options: list[str | None] | list[str]) -> str | None:
    found = [option for option in options if option]
    return either(*found) if found else None
