"""A request's questions as labels to score, and their odds as its reply."""

from collections.abc import Iterator
from functools import cache

from tokenizers import Tokenizer

from trueodds.engine.offload import give_way, offload
from trueodds.server.api.decisions.questions import answer, wording
from trueodds.server.api.shared.blame import blaming
from trueodds.server.api.shared.joins import TEXT_LABEL_SIZE, Joint, TextJoin, TokenJoin
from trueodds.server.api.shared.reply import usage_json
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.budget import paying
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.scorer import Scorer
from trueodds.server.pipeline.softmax import normalised
from trueodds.server.text.encoder import encode_after
from trueodds.server.text.prompts import Conversation
from trueodds.server.wire.decisions import DecisionRequest
from trueodds.server.wire.items import as_messages
from trueodds.server.wire.messages import Message

_NEAR = 64  # Characters from a label's end that have a say in its tokens there.


async def decisions(body: DecisionRequest, caller: Caller, pipeline: Pipeline) -> Json:
    salt = f"{body.cache_salt}\0{body.prompt_cache_key}" if body.prompt_cache_key else body.cache_salt
    scorer = Scorer(pipeline)
    joints = await _add(body, caller, pipeline, scorer, caller.salt(salt))
    odds = await scorer.run(caller, salt)
    answers = lazily(range(len(odds)), lambda at: answer(body.questions[at], normalised(joints[at].logprobs(odds[at]))))
    usage = usage_json(scorer.usage, "input", written=scorer.usage.prompt_tokens - scorer.usage.cached_tokens)
    return {**scorer.origin, "answers": answers, "usage": usage}


async def _add(body: DecisionRequest, caller: Caller, pipeline: Pipeline, scorer: Scorer, salt: str) -> list[Joint]:
    given = await offload(caller.size, lambda: [Message(**it).for_template() for it in as_messages(None, body.input)])
    wordings = await offload(caller.size, lambda: list(map(wording, body.questions)))
    count = sum(len(each.labels) for each in wordings)
    pipeline.config.limits.check("max_continuations", count, "The number of possible answers", "questions")
    joints: list[Joint] = []

    @cache  # Questions often have the same options.
    def join(opening: str, *labels: str) -> TextJoin | TokenJoin:
        if any(_merges(pipeline.prompts.backend, opening, label) for label in labels):
            return TextJoin(pipeline, labels, "options", salt, plain=True)
        return TokenJoin(pipeline, labels, "options", plain=True)

    def add() -> Iterator[int]:
        for question in wordings:
            give_way()
            conversation = Conversation(question.after(given), add_generation_prompt=False, continue_final_message=True)
            with blaming("input"):
                token_ids = pipeline.token_ids(conversation)
            with blaming("questions"):
                context, joint = yield from join(question.opening, *question.labels).to(token_ids)
                scorer.add(context, joint.paths, joint.tokens)
            joints.append(joint)

    await paying(caller.hold, caller.size + count * TEXT_LABEL_SIZE, add())
    return joints


def _merges(backend: Tokenizer, opening: str, label: str) -> bool:
    """Whether a token could lie across an end of the label, as `.\\n` does. Its own tokens would miss those odds."""
    seams = (opening, label[:_NEAR]), (label[-_NEAR:], "\n"), (label[-_NEAR:], "\n\n")
    return any(encode_after(backend, before, after) is None for before, after in seams)
