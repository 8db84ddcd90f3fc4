"""Decides what a request's reply may hold, and gets the grammar that holds it to that."""

from collections.abc import Callable, Collection

from trueodds.engine.offload import UNBOUNDED, offload
from trueodds.sampling.grammar import CompiledGrammar, GrammarPart, grammar_source
from trueodds.server.config import Limits
from trueodds.server.encoding import Json
from trueodds.server.structured.closing import closed
from trueodds.server.structured.conventions import Conventions
from trueodds.server.structured.demand import Demand, Function
from trueodds.server.structured.formats import THINK
from trueodds.server.structured.grammars import Grammars
from trueodds.server.structured.reply_grammar import reply_grammar
from trueodds.server.structured.shape import Calling, ReplyShape, Thinking
from trueodds.server.text.prompts import Conversation, Prompt, Prompts
from trueodds.server.text.vocabulary import Vocabulary

_TAIL_TOKENS = 16  # Enough to spell a thought's marker and the whitespace after it.


class Shaper:
    def __init__(
        self, prompts: Prompts, vocabulary: Vocabulary, eos_token_ids: Collection[int], limits: Limits
    ) -> None:
        self.conventions = Conventions.probe(prompts)
        self.grammars = Grammars(prompts.backend, vocabulary.bytes_of, eos_token_ids, limits)
        self._vocabulary = vocabulary

    async def shape(self, demand: Demand, prompt: Prompt, ids: list[int]) -> tuple[ReplyShape, CompiledGrammar | None]:
        """For a reply to `prompt`, whose tokens are `ids`. There is no grammar if the reply is free."""
        mode, functions, parallel, forced = demand.mode, demand.functions, demand.parallel, demand.mode == "required"
        if parallel is None:
            # A model that was not taught the call format seldom stops calling, once it is made to start.
            parallel = self.conventions.shows_tools or not forced
        answer = None if forced else demand.answer
        optional: Calling = "or_answer" if answer else "after_text"
        # Without a grammar, the model may call any tool, any number of times, with any arguments.
        free = mode == "auto" and parallel and sum(not function.strict for function in functions) == demand.offered
        constrained = answer is not None or (demand.offered > 0 and not free)
        shape = ReplyShape(
            thinking=self._thinking(prompt, ids, constrained) if isinstance(prompt, Conversation) else "never",
            thought=self.conventions.thought or THINK,
            calling="only" if forced else optional if mode == "auto" else "never",
            call_format=self.conventions.call_format if demand.offered else None,
            tool_names=frozenset(function.name for function in functions),
        )
        if not constrained:
            return shape, None

        def parts() -> list[GrammarPart]:
            schemas = {function.name: _arguments_schema(function, forced) for function in functions}
            return reply_grammar(shape, answer.grammar if answer else None, schemas, parallel, self.grammars.added_ids)

        if answer and functions:  # By itself first, so that a refusal names the field at fault.
            await self._compile(lambda: [answer.grammar], answer.param)
        return shape, await self._compile(parts, answer.param if answer and not functions else "tools")

    async def _compile(self, parts: Callable[[], list[GrammarPart]], param: str) -> CompiledGrammar:
        return await self.grammars.compile(await offload(UNBOUNDED, lambda: grammar_source(parts())), param)

    def _thinking(self, prompt: Conversation, prompt_ids: list[int], constrained: bool) -> Thinking:
        thought, begun = self.conventions.thought, prompt.continued
        if thought is None:  # A grammar offers no thought to a model that was not taught to end one.
            return "never" if constrained or begun else "optional"
        if begun:
            return "open" if begun.lstrip().startswith(thought.opener) and thought.closer not in begun else "never"
        tail = self._vocabulary.decode(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(thought.opener):
            return "open"
        return "never" if tail.endswith(thought.closer) else "optional"


def _arguments_schema(function: Function, forced: bool) -> Json:
    if not (forced or function.strict):
        return {"type": "object"}
    return {"type": "object"} | (
        closed(function.parameters) if function.parameters else {"additionalProperties": False}
    )
