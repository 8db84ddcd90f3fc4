"""Request bodies drawn from an OpenAPI document: a route's own example, with some parts changed."""

import copy
import json

from hypothesis import strategies as st

INTEGERS = st.integers(-1, 4) | st.sampled_from([100, 267, 268, 299, 300, -(2**31), 2**31, 2**63 - 1, 2**64, 10**40])
NUMBERS = st.floats(0, 2) | st.sampled_from([-0.0, -2, 100, -100, 5e-324, 1e-40, 1e-5, 1e38, 1e39, 1.7e308, 10**40])
AWKWARD_TEXTS = [
    *["", " ", "\n", "\0", "a", "5", "-1", "é🦊", "\ud83e", "\udd8a\ud83e", "\U0010ffff", "a b " * 300],
    *["<|im_end|>", "{{ 7 * 7 }}", "%s{0}", "(", "[a-z]{2}", "(a*)*b", '"', "{}", 'start: "a"', "../..", "tiny"],
]
TEXTS = st.sampled_from(AWKWARD_TEXTS) | st.text(max_size=6)
KEYS = st.sampled_from(["0", "5", "299", "type", "$ref", "properties", "enum", "text", "", "\ud83e"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | INTEGERS | NUMBERS | st.sampled_from([float("nan"), float("inf")]) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
_SCALARS = {"integer": INTEGERS, "number": NUMBERS, "string": TEXTS, "boolean": st.booleans(), "null": st.none()}


class Bodies:
    def __init__(self, document):
        self._schemas = document["components"]["schemas"]

    def resolve(self, schema):
        return self._schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def near(self, examples, schema):
        """JSON texts. Most changes have the declared type, so that they get past the first checks."""
        fields = {name: self._of_type(field) for name, field in self.resolve(schema)["properties"].items()}

        @st.composite
        def bodies(draw):
            body = copy.deepcopy(draw(st.sampled_from(examples)))
            for name in draw(st.lists(st.sampled_from(sorted(fields)), max_size=4)):
                body[name] = draw(fields[name])
            harm = draw(st.sampled_from(["none", "none", "value", "value", "bytes"]))
            if harm == "value":
                parent, key = draw(st.sampled_from(list(_places(body))))
                parent[key] = draw(ANYTHING)
            text = json.dumps(body).encode()
            if harm == "bytes":
                at = draw(st.integers(0, len(text)))
                text = text[:at] + draw(st.binary(max_size=2)) + text[at + draw(st.integers(0, 2)) :]
            return text

        return bodies()

    def _of_type(self, schema):
        schema = self.resolve(schema)
        if "const" in schema or "enum" in schema:
            return st.sampled_from(schema.get("enum") or [schema["const"]])
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return st.one_of([self._of_type(option) for option in options])
        if schema.get("type") == "array":
            return st.lists(self._of_type(schema.get("items", {})), max_size=3)
        if "properties" in schema:
            fields = {name: self._of_type(field) for name, field in schema["properties"].items()}
            required = {name: fields.pop(name) for name in schema.get("required", ())}
            return st.fixed_dictionaries(required, optional=fields)
        if schema.get("type") == "object":
            values = schema.get("additionalProperties")
            return st.dictionaries(KEYS, self._of_type(values if isinstance(values, dict) else {}), max_size=3)
        return _SCALARS.get(schema.get("type"), ANYTHING)


def _places(value):
    """Each (container, key) within `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
