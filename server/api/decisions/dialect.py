"""A request's questions as labels to score, and their odds as its reply."""

from functools import cache, partial

from trueodds.engine.offload import offload
from trueodds.server.api.decisions.questions import Wording, answer, wording
from trueodds.server.api.shared.labels import blaming, normalised, total_logprob
from trueodds.server.api.shared.reply import usage_json
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.scorer import Scorer
from trueodds.server.text.prompts import Conversation
from trueodds.server.wire.decisions import DecisionRequest
from trueodds.server.wire.items import as_messages
from trueodds.server.wire.messages import Message


async def decisions(body: DecisionRequest, caller: Caller, pipeline: Pipeline) -> Json:
    scorer = await _scorer(body, caller, pipeline)
    salt = f"{body.cache_salt}\0{body.prompt_cache_key}" if body.prompt_cache_key else body.cache_salt
    logprobs = await scorer.run(caller, salt, keep=total_logprob)
    answers = lazily(range(len(logprobs)), lambda at: answer(body.questions[at], normalised(logprobs[at])))
    usage = usage_json(scorer.usage, "input", written=scorer.usage.prompt_tokens - scorer.usage.cached_tokens)
    return {**scorer.origin, "answers": answers, "usage": usage}


async def _scorer(body: DecisionRequest, caller: Caller, pipeline: Pipeline) -> Scorer:
    given = await offload(caller.size, lambda: [Message(**it).for_template() for it in as_messages(None, body.input)])
    wordings = await offload(caller.size, lambda: list(map(wording, body.questions)))
    count = sum(len(each.labels) for each in wordings)
    pipeline.config.limits.check("max_continuations", count, "The number of possible answers", "questions")
    scorer = Scorer(pipeline)
    label_ids = cache(partial(pipeline.prompts.within_text, plain=True))  # Questions often have the same options.

    def add(question: Wording) -> None:
        conversation = Conversation(question.after(given), add_generation_prompt=False, continue_final_message=True)
        with blaming("input"):
            context = pipeline.token_ids(conversation)
        with blaming("questions"):
            scorer.add(context, list(map(label_ids, question.labels)))

    for question in wordings:  # One at a time, so that the work ends if the client leaves.
        await offload(caller.size, add, question)
    return scorer
