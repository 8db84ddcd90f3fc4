"""A reply's shape, with its parser and its grammar."""

from trueodds.server.structured.demand import Function
from trueodds.server.structured.formats import THINK, THOUGHT_FORMATS
from trueodds.server.structured.parser import ReplyParser
from trueodds.server.structured.recipe import Recipe
from trueodds.server.structured.schemas.unquoted import parameter_types
from trueodds.server.structured.shape import ReplyShape


def shape_for(call_format, schemas, thought=None, **others):
    own = (it for it in THOUGHT_FORMATS if it.channels and it.channels.call_format is call_format)
    tools = {name: parameter_types(schema) for name, schema in schemas.items()}
    others = {"calling": "after_text"} | others
    return ReplyShape(thought=thought or next(own, THINK), call_format=call_format, tools=tools, **others)


def grammar_for(compiler, shape, schemas, answer=None, parallel=True):
    functions = [Function(name, schema, strict=True) for name, schema in schemas.items()]
    return compiler.compile(Recipe(answer, shape, functions, parallel, compiler.added_ids).build().source)


def read(shape, chunks, cut=False):
    """Returns (reasoning, content, [(name, arguments)])."""
    parser = ReplyParser(shape)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", last=True, cut=cut)
    texts, calls = {"reasoning": "", "content": ""}, []
    for part in parts:
        if part.kind == "call":
            calls.append((part.text, ""))
        elif part.kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + part.text)
        else:
            texts[part.kind] += part.text
    return texts["reasoning"], texts["content"], calls
