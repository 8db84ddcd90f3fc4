"""Writes calls as a model does, for a template that leaves them out of the prompt."""

import json
import re
from string import Template
from typing import Any

from trueodds.server.encoding import Json
from trueodds.server.structured.formats import GAP, JSON, CallFormat, Fields, Notation

_OPENS_A_TAG = re.compile(r"<(?=/?tool)")


def inert_json(value: Any) -> str:
    """JSON whose strings cannot close the tag around it, or open another."""
    return _OPENS_A_TAG.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))


def as_object(arguments: Any) -> Json:
    """The arguments of a call that was cut short, or that the model got wrong, are only a text."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def spelled(call_format: CallFormat, functions: list[Json]) -> str:
    """Each function has a `name` and `arguments`. The format has an opener."""
    calls = [_call(call_format, function) for function in functions]
    blocks = [_joined(call_format.separator, calls)] if call_format.separator else calls
    return GAP.join(call_format.openers[0] + call_format.begin + block + call_format.end for block in blocks)


def _call(call_format: CallFormat, function: Json) -> str:
    name, arguments, notation = function["name"], function["arguments"], call_format.notation or JSON
    if not call_format.heads:
        return inert_json({"name": name, call_format.arguments_key: arguments})
    if fields := call_format.fields:
        written = _joined(fields.separator, [_field(fields, notation, *each) for each in as_object(arguments).items()])
    else:
        written = _value(notation, arguments)
    return Template(call_format.heads[0]).substitute(name=name) + written + call_format.tail


def _field(fields: Fields, notation: Notation, key: str, value: Any) -> str:
    unquoted = fields.end and isinstance(value, str)
    markup = Template(fields.key if unquoted else fields.typed_key or fields.key).substitute(key=key)
    return markup + fields.padding + (value if unquoted else _value(notation, value)) + fields.padding + fields.end


def _value(notation: Notation, value: Any) -> str:
    match value:
        case bool() | None if notation.python:
            return repr(value)
        case str() if notation.fence:
            return notation.fence + value + notation.fence
        case list() if notation.fence:
            return f"[{','.join(_value(notation, item) for item in value)}]"
        case dict() if notation.fence:
            return f"{{{','.join(f'{key}:{_value(notation, item)}' for key, item in value.items())}}}"
    return inert_json(value)


def _joined(separator: str, texts: list[str]) -> str:
    return (separator if separator == GAP else f"{separator} ").join(texts)
