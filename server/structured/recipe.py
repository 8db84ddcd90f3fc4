"""From what a request demands to its grammar's source. It runs in the trial's process, which bounds its time."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from trueodds.server.encoding import Json
from trueodds.server.structured.demand import INPUT_KEY, Function
from trueodds.server.structured.gbnf import is_gbnf, read_gbnf
from trueodds.server.structured.lark_pattern import lark_pattern
from trueodds.server.structured.lexemes import to_lark
from trueodds.server.structured.parts import GrammarPart, Refused, grammar_source, json_part, lark_part, objection_to
from trueodds.server.structured.reply_grammar import reply_grammar
from trueodds.server.structured.schemas.enforcing import Gap, enforceable
from trueodds.server.structured.shape import ReplyShape

# Lark options that need the sampler to change its temperature or to take tokens back.
_UNENFORCED_OPTION = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[[^\]\n]*\b(temperature|stop)[ \t]*=", re.MULTILINE)
_ANY_OBJECT = {"type": "object"}
_MALFORMED = (TypeError, AttributeError, LookupError, RecursionError)  # What a schema's keywords of any form lead to.
_NEED_KEYS = ("required", "minProperties", "patternProperties", "$ref", "anyOf", "oneOf", "allOf")


class Built(NamedTuple):
    source: str
    relaxed: list[str]  # What is not enforced, each as a tool's name and a JSON pointer.


@dataclass(frozen=True)
class Recipe:
    answer: GrammarPart | None = None
    shape: ReplyShape = field(default_factory=ReplyShape)
    functions: Sequence[Function] = ()  # Each is held to its parameters.
    parallel: bool = False
    added_ids: Mapping[str, int] = field(default_factory=dict)  # The tokens of the shape's markup.

    def build(self) -> Built:
        """Raises Refused."""
        try:
            return self._build(search=False)
        except (Refused, *_MALFORMED):
            return self._build(search=True)

    def _build(self, *, search: bool) -> Built:
        """With `search`, each tool's grammar and each keyword of the answer is tried alone, to find the fault."""
        answer = self.answer and _answer_part(self.answer, search)
        schemas, relaxed = {}, []
        for function in self.functions:
            schemas[function.name], gaps = self._parameters(function, search)
            if gaps and function.strict:
                place, cause = gaps[0]
                where = "in its grammar" if function.input_grammar else f"at {place}"
                raise Refused(f"the tool {function.name}, {where}: {cause}")
            relaxed += [function.name + gap.place for gap in gaps]
        parts = reply_grammar(self.shape, answer, schemas, self.parallel, self.added_ids)
        if objection := objection_to(*parts):
            raise Refused(objection)
        for part in parts:
            # llguidance works through a step's remainders only when it makes a matcher, and 123456789 takes minutes.
            if "multipleOf" in str(part.get("json_schema")):
                LLMatcher(LLTokenizer("byte"), grammar_source([part]), log_level=0)
        return Built(grammar_source(parts), relaxed)

    def _parameters(self, function: Function, search: bool) -> tuple[Json, list[Gap]]:
        try:
            # Always alone too: among others, a tool that no call fits would just be left out.
            for searching in (False, True):
                schema, gaps = _enforceable(_arguments_schema(function), searching)
                if not (objection := objection_to(json_part(schema))):
                    break
            if search and not objection:
                objection = objection_to(
                    *reply_grammar(self.shape, None, {function.name: schema}, False, self.added_ids)
                )
            if objection:
                raise Refused(objection)
        except Refused as refusal:
            return _ANY_OBJECT, [Gap("#", str(refusal))]
        except _MALFORMED:
            return _ANY_OBJECT, [Gap("#", "it is not a JSON Schema, or nests too deeply")]
        return schema, gaps


def _arguments_schema(function: Function) -> Json:
    parameters = function.parameters or {"properties": {}}
    if function.input_grammar:
        syntax, definition = function.input_grammar
        pattern = f"^(?:{lark_pattern(definition) if syntax == 'lark' else definition})$"
        return {**parameters, "properties": {INPUT_KEY: {"type": "string", "pattern": pattern}}}
    other_keys = any(parameters.get(key) for key in _NEED_KEYS)
    if parameters.get("properties") == {} and not other_keys:  # Here alone, that means no keys at all.
        return {**_ANY_OBJECT, "additionalProperties": False, **parameters}
    return _ANY_OBJECT | parameters


def _enforceable(schema: Json, search: bool) -> tuple[Json, list[Gap]]:
    try:
        return enforceable(schema, search=search)
    except _MALFORMED:
        raise Refused(objection_to(json_part(schema)) or "it is not a JSON Schema") from None


def _answer_part(part: GrammarPart, search: bool) -> GrammarPart:
    if "json_schema" in part:
        schema, gaps = _enforceable(part["json_schema"], search)
        for place, cause in gaps:
            raise Refused(f"at {place}: {cause}")
        return json_part(schema)
    if "lark_or_gbnf" in part:
        text = part["lark_or_gbnf"].removeprefix("\ufeff")
        part = lark_part(to_lark(read_gbnf(text)) if is_gbnf(text) else text)
        if option := _UNENFORCED_OPTION.search(part["lark_grammar"]):
            raise Refused(f"the rule option {option[1]} is not supported")
    return part
