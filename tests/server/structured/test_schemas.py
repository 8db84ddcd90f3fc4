"""Rewritten schemas against jsonschema, which judges by the schema as it was sent."""

import json
import random
import re
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from tests.server.structured.families import record
from tests.server.structured.reading import shape_for
from trueodds.server.structured.demand import Function
from trueodds.server.structured.formats import CALL_FORMATS, HERMES
from trueodds.server.structured.parts import Refused, json_part
from trueodds.server.structured.recipe import Recipe
from trueodds.server.structured.schemas.strings import FORMATS, string_conditions

BYTES = LLTokenizer("byte")


def admitted(source, texts):
    start = LLMatcher(BYTES, source, log_level=0)
    assert not start.is_error(), start.get_error()

    def admits(text):
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()

    return list(filter(admits, texts))


def source_of(schema):
    return Recipe(json_part(schema)).build().source


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


_NUMBER, _TEXT = {"type": "integer"}, {"type": "string"}
_AB = {"type": "object", "properties": {"a": _NUMBER, "b": _NUMBER}}
_OBJECTS = [{}, {"a": 1}, {"b": 2}, {"a": 1, "b": 2}, {"a": "x"}]
_SCALARS = [None, True, 0, 5, 7, "", "a", "abc", [], [1], ["a"], {}]
EXACT = {
    "zod's record": ({"type": "object", "propertyNames": _TEXT, "additionalProperties": _NUMBER}, _OBJECTS),
    "keys of an enum": (
        {"type": "object", "propertyNames": {"$ref": "#/$defs/Key"}, "additionalProperties": _NUMBER}
        | {"$defs": {"Key": {"enum": ["a"], "title": "Key", "type": "string"}}},
        _OBJECTS,
    ),
    "keys of a pattern": ({"type": "object", "propertyNames": {"pattern": "^b"}}, _OBJECTS),
    "short keys": ({"type": "object", "propertyNames": {"maxLength": 1}}, [{"a": 1}, {"ab": 1}]),
    "a private format": ({"type": "string", "format": "path"}, _SCALARS),
    "a private draft": ({"$schema": "http://json-schema.org/schema#", "type": "string"}, _SCALARS),
    "no listed keys": ({"type": "object", "properties": {}}, _OBJECTS),
    "any items": ({"type": "array", "uniqueItems": False}, [[], [1, 1]]),
    "one item": ({"type": "array", "uniqueItems": True, "maxItems": 1}, [[], [1], [1, 2]]),
    "zod's optional": ({"anyOf": [{"not": {}}, _TEXT]}, _SCALARS),
    "not a type": ({"not": {"type": ["string", "null"]}}, _SCALARS),
    "not both": (_AB | {"not": {"required": ["a", "b"]}}, _OBJECTS),
    "dependent keys": (_AB | {"dependentRequired": {"a": ["b"]}}, _OBJECTS),
    "draft 7's dependencies": (
        _AB | {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"b": {"required": ["a"]}}},
        _OBJECTS,
    ),
    "either key": (_AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, _OBJECTS),
    "other keys": (
        {"oneOf": [{"type": "object", "properties": {key: _NUMBER}, "required": [key]} for key in "ab"]},
        _OBJECTS,
    ),
    "ranges": ({"oneOf": [_NUMBER | {"exclusiveMaximum": 5}, _NUMBER | {"minimum": 5}]}, _SCALARS),
    "lengths": ({"oneOf": [_TEXT | {"maxLength": 1}, _TEXT | {"minLength": 2}]}, _SCALARS),
    "lists": ({"oneOf": [{"type": "array", "items": it, "minItems": 1} for it in (_NUMBER, _TEXT)]}, _SCALARS),
    "many constants": ({"oneOf": [{"const": f"a{index}", "title": "A"} for index in range(400)]}, ["a7", "a"]),
    "a $ref into a oneOf": (
        record(a={"oneOf": [_NUMBER, _TEXT]}, b={"$ref": "#/properties/a/oneOf/0"}),
        [{"a": "x", "b": 1}, {"a": 1, "b": "x"}],
    ),
    "an unused definition": (_TEXT | {"$defs": {"Set": {"uniqueItems": True, "oneOf": [{}, _TEXT]}}}, _SCALARS),
    "pydantic's tagged union": (
        Home.model_json_schema(),
        [{"pet": pet} for pet in ({"kind": "cat", "lives": 9}, {"kind": "dog"}, {"kind": "cat"}, {"kind": "eel"})],
    ),
}


@pytest.mark.filterwarnings("ignore:The metaschema")
@pytest.mark.parametrize("name", EXACT)
def test_a_rewritten_schema_judges_as_the_one_that_was_sent(name):
    schema, values = EXACT[name]
    sent = json.dumps(schema)
    validator = jsonschema.validators.validator_for(schema)(schema)
    assert admitted(source_of(schema), map(json.dumps, values)) == [
        json.dumps(it) for it in values if validator.is_valid(it)
    ]
    assert json.dumps(schema) == sent


def random_schema(source, depth):
    def inner():
        return random_schema(source, depth - 1)

    keys = sorted(source.sample("ab", source.randint(1, 2)))
    leaves = [_TEXT, _NUMBER, _NUMBER | {"minimum": 5}, _NUMBER | {"maximum": 5}, {"type": "number"}, {}]
    leaves += [{"enum": source.sample(_SCALARS, 2)}, {"required": keys}]
    match source.randrange(6) if depth else None:
        case 0 | 1:
            return {
                "type": "object",
                "properties": {key: inner() for key in keys},
                "required": keys[: source.randrange(3)],
            }
        case 2 | 3:
            return {source.choice(["oneOf", "oneOf", "anyOf"]): [inner(), inner()]} | source.choice([{}, {}, _AB])
        case 4:
            return source.choice([{"not": inner()}, _AB | {"dependentSchemas": {keys[0]: inner()}}])
    return source.choice(leaves)


def test_no_random_schema_admits_a_value_that_breaks_it():
    source, built = random.Random(0), 0
    values = [*_SCALARS, *_OBJECTS, {"b": 2, "a": 1}, *({key: it} for key in "ab" for it in _SCALARS + _OBJECTS)]
    for _ in range(700):
        schema = random_schema(source, 3)
        try:
            grammar = source_of(schema)
        except Refused:
            continue
        built += "oneOf" in json.dumps(schema)
        validator = jsonschema.Draft202012Validator(schema)
        assert [
            it for it in admitted(grammar, map(json.dumps, values)) if not validator.is_valid(json.loads(it))
        ] == [], schema
    assert built > 50


def test_a_decimal_step_admits_its_multiples_and_no_others():
    for step in map(Decimal, [f"0.{count:02}" for count in range(1, 47)] + ["0.57", "2.5", "1.15", "0.0001", "0.125"]):
        numbers = [step * count / parts for count in (0, 1, -2, 3, 10, 100, 1000) for parts in (1, 2, 5)]
        texts = [f"{number.normalize():f}" for number in numbers]
        grammar = source_of({"type": "number", "multipleOf": float(step)})
        assert admitted(grammar, texts) == [text for text in texts if Decimal(text) % step == 0], step


SAMPLES = {
    "date": ["2024-02-29", "2000-02-29", "2023-12-31"],
    "time": ["23:59:59Z", "08:30:00.25+05:30"],
    "date-time": ["2026-01-31T09:00:00Z"],
    "duration": ["P1Y2M3DT4H5M6S", "PT30M", "P2W"],
    "email": ["first.last+tag@example.org"],
    "hostname": ["a-b.example.org"],
    "ipv4": ["192.0.2.255"],
    "ipv6": ["::1", "2001:db8::8:800", "1:2:3:4:5:6:7:8"],
    "uri": ["https://me@example.org:8080/a%20b?c=d#e", "mailto:a@example.org"],
    "uuid": ["550e8400-e29b-41d4-a716-446655440000"],
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_no_wider_without_quotes_than_in_json(name):
    source, texts = random.Random(0), list(SAMPLES[name])
    for text in SAMPLES[name] * 100:
        at = source.randrange(len(text))
        texts.append(text[:at] + source.choice(["", *"019:-.aT/ "]) + text[at + source.randrange(2) :])
    (terminal,) = string_conditions({"format": name})
    ours = admitted(f"start: {terminal}", texts)
    assert ours[: len(SAMPLES[name])] == SAMPLES[name] and len(ours) < len(texts)
    quoted = list(map(json.dumps, ours))
    assert admitted(source_of({"type": "string", "format": name}), quoted) == quoted


FAULTS = {
    "#/properties/v/pattern": _TEXT | {"pattern": "^(?!-)[a-z-]+$"},
    "#/properties/v/items/uniqueItems": {"type": "array", "items": {"type": "array", "uniqueItems": True}},
    "#/properties/v/$ref": {"$ref": "#/nowhere"},
    "#/properties/v/oneOf": {"oneOf": [_NUMBER, {"type": "number"}]},
    "#/properties/v/format": _TEXT | {"format": "regex"},
    "#/properties/v/maximum": _NUMBER | {"minimum": 3, "maximum": 1},
    "#/properties/v/multipleOf": {"type": "number", "multipleOf": 0.53},
    "#/properties/v/type": {"type": "float"},
    "#/properties/v/patternProperties": {"patternProperties": {"(?=a)": {}}, "additionalProperties": False},
    "#": {"properties": 5},
}


def tools_recipe(call_format, *functions):
    shape = shape_for(call_format, {it.name: it.parameters or {} for it in functions}, calling="only")
    return Recipe(None, shape, functions)


@pytest.mark.parametrize("place", FAULTS)
@pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda it: it.name)
def test_what_cannot_be_enforced_is_relaxed_or_refused_by_its_place(call_format, place):
    sound, odd = Function("dial", record(level=_NUMBER), True), Function("odd", record(v=FAULTS[place]), False)
    assert tools_recipe(call_format, sound, odd).build().relaxed == [f"odd{place}"]
    with pytest.raises(Refused, match=f"the tool odd, at {re.escape(place)}: "):
        tools_recipe(call_format, sound, odd._replace(strict=True)).build()


def test_the_rest_of_a_relaxed_tool_is_still_enforced():
    schema = record(v=_TEXT | {"pattern": "(?!-)", "maxLength": 2})
    grammar = tools_recipe(HERMES, Function("odd", schema, False)).build().source
    calls = [f'<tool_call>{{"name": "odd", "arguments": {{"v": {it}}}}}</tool_call>' for it in ('"-a"', '"abc"', "1")]
    assert admitted(grammar, calls) == calls[:1]


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}])
def test_parameters_that_list_no_keys_mean_no_arguments(parameters):
    grammar = tools_recipe(HERMES, Function("ring", parameters, False)).build().source
    calls = [f'<tool_call>{{"name": "ring", "arguments": {it}}}</tool_call>' for it in ("{}", '{"a": 1}')]
    assert admitted(grammar, calls) == calls[:1]
