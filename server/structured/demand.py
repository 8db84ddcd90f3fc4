"""What a request demands of its reply, in no dialect's words."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trueodds.sampling.grammar import GrammarPart
from trueodds.server.encoding import Json

ToolMode = Literal["none", "auto", "required"]


class Answer(NamedTuple):
    grammar: GrammarPart  # Of the reply's content.
    param: str  # The field that asked for it.


class Function(NamedTuple):
    name: str
    parameters: Json | None
    strict: bool


@dataclass(frozen=True)
class Demand:
    answer: Answer | None = None
    offered: int = 0  # How many tools the prompt describes.
    mode: ToolMode = "none"
    functions: Sequence[Function] = ()  # Those that may be called.
    parallel: bool | None = False  # Whether it may call more than once. None if the request does not say.
