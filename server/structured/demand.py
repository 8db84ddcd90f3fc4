"""What a request demands of its reply, in no dialect's words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trueodds.server.encoding import Json
from trueodds.server.structured.parts import GrammarPart

ToolMode = Literal["none", "auto", "required"]
INPUT_KEY = "input"  # The one parameter of a function that stands for a tool which takes free text.


class Answer(NamedTuple):
    grammar: GrammarPart  # Of the reply's content. A schema is as it was sent.
    param: str  # The field that asked for it.


class InputGrammar(NamedTuple):
    syntax: Literal["lark", "regex"]
    definition: str


class Function(NamedTuple):
    name: str
    parameters: Json | None
    strict: bool
    input_grammar: InputGrammar | None = None  # Of its parameter INPUT_KEY.


@dataclass(frozen=True)
class Demand:
    answer: Answer | None = None
    offered: int = 0  # How many tools the prompt describes.
    mode: ToolMode = "none"
    functions: Sequence[Function] = ()  # Those that may be called.
    parallel: bool | None = False  # Whether it may call more than once. None if the request does not say.
    well_formed: bool = False  # Even a call that is not held to its schema must have an object for its arguments.
    thinking_budget: int | None = None  # In tokens.
