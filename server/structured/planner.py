"""Decides what a request's reply may hold, and gets the grammar that holds it to that."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from trueodds.sampling.errors import InvalidRequest
from trueodds.sampling.grammar import CompiledGrammar, GrammarPart, grammar_source
from trueodds.server.config import Limits
from trueodds.server.structured import history
from trueodds.server.structured.answers import answer_field, answer_part, arguments_schema
from trueodds.server.structured.dialect import Dialect, Json
from trueodds.server.structured.formats import THINK
from trueodds.server.structured.grammars import Grammars
from trueodds.server.structured.reply_grammar import reply_grammar
from trueodds.server.structured.shape import Calling, ReplyShape, Thinking
from trueodds.server.text.prompts import Prompts
from trueodds.server.text.vocabulary import Vocabulary
from trueodds.server.wire.structured import (
    AllowedChoice,
    AnswerFields,
    Function,
    NamedChoice,
    Tool,
    ToolFields,
    ToolMode,
)

_TAIL_TOKENS = 16  # Enough to spell a thought's marker and the whitespace after it.


@dataclass(frozen=True)
class ReplyPlan:
    shape: ReplyShape
    grammar: CompiledGrammar | None
    marker_ids: frozenset[int]  # The parser must see these, even if other special tokens are skipped.


class Planner:
    def __init__(
        self, prompts: Prompts, vocabulary: Vocabulary, eos_token_ids: Collection[int], limits: Limits
    ) -> None:
        self._token_to_id = prompts.backend.token_to_id
        self._vocabulary = vocabulary
        self._dialect = Dialect.probe(prompts.template or "", prompts.render)
        self._grammars = Grammars(prompts.backend, vocabulary.bytes_of, eos_token_ids, limits)

    def close(self) -> None:
        self._grammars.close()

    def for_template(self, messages: list[Json], tools: Sequence[Tool]) -> tuple[list[Json], list[Json] | None]:
        """The messages and the tools to give `Prompts.chat`. It blocks."""
        return history.for_template(messages, [tool.sent for tool in tools], self._dialect)

    async def answer_grammar(self, fields: AnswerFields) -> CompiledGrammar | None:
        """For a completion, which is an answer and nothing else."""
        param = answer_field(fields)
        return None if param is None else await self._compile(lambda: [answer_part(fields)], param)

    async def plan(self, fields: ToolFields, prompt_ids: list[int], begun: str = "") -> ReplyPlan:
        """`begun` is the text of a final message that the reply continues."""
        answer_param = answer_field(fields)
        mode, functions, parallel = _offer(fields)
        if (
            mode == "required"
            and not self._dialect.shows_tools
            and "parallel_tool_calls" not in fields.model_fields_set
        ):
            parallel = False  # A model that was not taught this format seldom stops calling.
        answered = answer_param is not None and mode != "required"
        calling: Calling = "never"
        if mode == "required":
            calling = "only"
        elif mode == "auto":
            calling = "or_answer" if answered else "after_text"
        offered = len(fields.tools)
        # Left to itself, the model may call any tool, any number of times, with any arguments.
        restricted = mode != "auto" or not parallel or len(functions) < offered or any(it.strict for it in functions)
        constrained = answered or (offered > 0 and restricted)

        shape = ReplyShape(
            thinking=self._thinking(prompt_ids, begun, constrained),
            thought=self._dialect.thought or THINK,
            calling=calling,
            call_format=self._dialect.call_format if offered else None,
            tool_names=frozenset(function.name for function in functions),
        )
        marker_ids = frozenset(token for token in map(self._token_to_id, shape.markers) if token is not None)
        if not constrained:
            return ReplyPlan(shape, None, marker_ids)

        def parts() -> list[GrammarPart]:
            answer = answer_part(fields) if answered else None
            schemas = {function.name: arguments_schema(function, forced=mode == "required") for function in functions}
            return reply_grammar(shape, answer, schemas, parallel, self._grammars.added_ids)

        if answered and functions:  # By itself first, so that a refusal names the field at fault.
            await self.answer_grammar(fields)
        param = answer_param if answer_param and not functions else "tools"
        return ReplyPlan(shape, await self._compile(parts, param), marker_ids)

    async def _compile(self, parts: Callable[[], list[GrammarPart]], param: str) -> CompiledGrammar:
        # On a thread, since a schema's size is not known until its source is written.
        return await self._grammars.compile(await asyncio.to_thread(lambda: grammar_source(parts())), param)

    def _thinking(self, prompt_ids: list[int], begun: str, constrained: bool) -> Thinking:
        thought = self._dialect.thought
        if thought is None:  # A grammar offers no thought to a model that was not taught to end one.
            return "never" if constrained or begun else "optional"
        if begun:
            return "open" if begun.lstrip().startswith(thought.opener) and thought.closer not in begun else "never"
        tail = self._vocabulary.decode(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(thought.opener):
            return "open"
        return "never" if tail.endswith(thought.closer) else "optional"


def _offer(fields: ToolFields) -> tuple[ToolMode, list[Function], bool]:
    """Whether the reply may or must call, the functions open to it, and whether it may call more than once."""
    functions: dict[str, Function] = {}
    for tool in fields.tools:
        if functions.setdefault(tool.function.name, tool.function) is not tool.function:
            raise InvalidRequest(f"tools has two functions named {tool.function.name}.", "tools")

    def named(choice: NamedChoice) -> Function:
        if choice.function.name not in functions:
            raise InvalidRequest(f"tool_choice names {choice.function.name}, which is not in tools.", "tool_choice")
        return functions[choice.function.name]

    choice, parallel = fields.tool_choice, fields.parallel_tool_calls
    if isinstance(choice, NamedChoice):
        return "required", [named(choice)], False
    if isinstance(choice, AllowedChoice):
        allowed = {function.name: function for function in map(named, choice.allowed_tools.tools)}
        return choice.allowed_tools.mode, list(allowed.values()), parallel
    if choice == "required" and not functions:
        raise InvalidRequest('tool_choice is "required", but there are no tools.', "tool_choice")
    if choice == "none" or not functions:
        return "none", [], False
    return choice, list(functions.values()), parallel
