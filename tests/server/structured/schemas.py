"""Schemas that between them use every keyword that is enforced."""

from tests.server.structured.families import record

_TEXT, _SMALL = {"type": "string"}, {"type": "integer", "minimum": -5, "maximum": 120}
SCHEMAS = {
    "record": record(name=_TEXT, age=_SMALL, member={"type": "boolean"}),
    "optional": {"type": "object", "properties": {"a": _TEXT, "b": _SMALL}},
    "odd keys": record(**{'"\\\n': _SMALL, "é🦊": _TEXT, "": {"type": "null"}, "<|im_end|>": _SMALL}),
    "map": {"type": "object", "additionalProperties": _SMALL, "minProperties": 1, "maxProperties": 3},
    "pattern keys": {"type": "object", "patternProperties": {"^x[0-9]$": _SMALL}, "additionalProperties": False},
    "any object": {"type": "object"},
    "anything": {},
    "enum": {"enum": ["red", "réd", 3, 2.5, None, [1], {"a": True}]},
    "const": {"const": {"a": [1, "b"]}},
    "types": {"type": ["string", "null", "boolean"]},
    "length": {"type": "string", "minLength": 3, "maxLength": 6},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    "date": {"type": "string", "format": "date"},
    "formats": record(at={"type": "string", "format": "ipv4"}, key={"type": "string", "format": "uuid"}),
    "range": {"type": "number", "exclusiveMinimum": -1.5, "exclusiveMaximum": 2.25},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 900},
    "list": {"type": "array", "items": _TEXT, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [_SMALL, _TEXT], "items": False, "minItems": 2},
    "matrix": {"type": "array", "maxItems": 3, "items": {"type": "array", "items": _SMALL, "maxItems": 2}},
    "anyOf": {"anyOf": [record(cat=_TEXT), {"type": "array", "items": _SMALL, "maxItems": 2}]},
    "oneOf": {"oneOf": [record(kind={"const": "a"}, size=_SMALL), record(kind={"const": "b"}, name=_TEXT)]},
    "allOf": {"allOf": [_SMALL, {"minimum": 100}]},
    "$defs": record(home={"$ref": "#/$defs/Place"}) | {"$defs": {"Place": record(town=_TEXT, floor=_SMALL)}},
    "recursive": record(value=_SMALL, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "text or number": {"anyOf": [_TEXT, _SMALL, {"type": "array", "items": _SMALL, "maxItems": 1}]},
    "look-alikes": {"enum": ["1", 2, "null", True, "[]", ""]},
    "search": {"type": "string", "pattern": "^a|b$", "maxLength": 3},
    "two patterns": _TEXT | {"allOf": [{"pattern": "^a.{1,3}$"}, {"pattern": "^[a-c]+c$"}]},
    "quarters": {"type": "number", "multipleOf": 0.25, "minimum": 0, "maximum": 9},
    "short keys": {"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": _SMALL},
    "no value fits": {"type": "object", "properties": {"a": {"enum": ["abc"], "maxLength": 2}, "b": _SMALL}},
    "annotated": record(a={"type": "boolean", "title": "A", "description": "B", "default": True, "examples": [False]}),
}
