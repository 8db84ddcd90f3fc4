"""A processor's JSON arguments, checked by pydantic against its constructor's annotations."""

import inspect
import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from types import GenericAlias, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trueodds.sampling.params import ProcessorFactory
from trueodds.sampling.processors.chain import SUPPLIED
from trueodds.server.encoding import Json


class Arguments:
    def __init__(self, factory: ProcessorFactory) -> None:
        self.schema: Json = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
        self._types: dict[str, TypeAdapter[Any]] = {}
        for name, parameter in inspect.signature(factory).parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.schema["additionalProperties"] = True
            elif parameter.kind is not parameter.VAR_POSITIONAL and name not in SUPPLIED:
                self._types[name] = _type_of(parameter, factory)
                described = self.schema["properties"][name] = self._types[name].json_schema()
                if parameter.default is parameter.empty:
                    self.schema["required"].append(name)
                with suppress(TypeError, ValueError):  # A default that JSON cannot spell goes unlisted.
                    described["default"] = json.loads(json.dumps(parameter.default, allow_nan=False))

    def read(self, args: Json) -> Json:
        """A copy of `args` in the constructor's types. A null is an absent argument. Raises ValueError."""
        given = {name: json.dumps(value) for name, value in args.items() if value is not None}
        for name in given:
            if name in SUPPLIED:
                raise ValueError(f"{name} is supplied by the server and cannot be set.")
            if name not in self._types and not self.schema["additionalProperties"]:
                raise ValueError(f"{name[:80]!r} is not an argument; it takes {', '.join(self._types) or 'none'}.")
        for name in self.schema["required"]:
            if name not in given:
                raise ValueError(f"{name} is required.")
        return {name: _value(name, text, self._types.get(name, _ANY)) for name, text in given.items()}


_ANY = TypeAdapter[Any](Any)
_SCALARS = {bool, int, float, str, NoneType}


def _type_of(parameter: inspect.Parameter, factory: ProcessorFactory) -> TypeAdapter[Any]:
    """One annotation at a time, since another may name what only type checkers import."""
    owner = inspect.getattr_static(factory, "__init__") if inspect.isclass(factory) else factory
    names = getattr(sys.modules.get(getattr(owner, "__module__", "")), "__dict__", {})
    with suppress(NameError, AttributeError, SyntaxError, TypeError):
        [hint] = get_type_hints(SimpleNamespace(__annotations__={"it": parameter.annotation}), names).values()
        return TypeAdapter(_in_json(hint), config=ConfigDict(strict=True, allow_inf_nan=False))
    return _ANY


def _in_json(hint: Any) -> Any:
    """Any collection arrives as a list. A type that JSON has no word for is left to the constructor to check."""
    origin, parts = get_origin(hint) or hint, get_args(hint) or (Any, Any)
    if origin in (Union, UnionType):
        return Union[*map(_in_json, parts)]
    if origin in (list, set, frozenset, tuple, Sequence, Collection, Iterable):
        return GenericAlias(list, Any if origin is tuple and ... not in parts else _in_json(parts[0]))
    if origin in (dict, Mapping):
        return GenericAlias(dict, (int if parts[0] is int else str, _in_json(parts[1])))
    return hint if {*(map(type, parts) if origin is Literal else [origin])} <= _SCALARS else Any


def _value(name: str, text: str, adapter: TypeAdapter[Any]) -> Any:
    with suppress(ValidationError):
        return adapter.validate_json(text)
    try:  # To JSON, 2.0 is 2.
        whole = json.loads(text, parse_float=lambda it: int(float(it)) if float(it).is_integer() else float(it))
        return adapter.validate_json(json.dumps(whole))
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, (name, *problem['loc'])))}: {problem['msg']}.") from None
