"""The request fields that dialects share, as a job and its prompts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trueodds.engine import InvalidRequest
from trueodds.server.api.shared.demands import tool_demand
from trueodds.server.pipeline.job import Job
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.structured.demand import Demand
from trueodds.server.text.prompts import Conversation, Prompt, Text
from trueodds.server.wire.chat import ChatRequest
from trueodds.server.wire.pooling import InputOrMessages
from trueodds.server.wire.sampling import ChoiceFields
from trueodds.server.wire.scoring import PromptOrMessages

# These have one name and one meaning on the wire and in `SamplingParams`.
_AS_GIVEN = {
    *("seed", "logit_bias", "repetition_penalty", "frequency_penalty", "presence_penalty", "allowed_token_ids"),
    *("temperature", "min_p", "top_k", "top_p", "min_tokens", "ignore_eos", "stop_token_ids"),
    *("logprobs_mode", "logprobs_detail"),
}


def job_of(fields: ChoiceFields, prompts: Sequence[Prompt], demand: Demand, pipeline: Pipeline) -> Job:
    def capped(alternatives: int | None, param: str) -> int | None:
        return alternatives and pipeline.within_vocabulary(alternatives, param)

    _refuse_text_keys(fields.logit_bias, pipeline)
    counted_by = "logprobs" if fields.top_logprobs is None else "top_logprobs"
    sampling = {name: getattr(fields, name) for name in _AS_GIVEN & fields.model_fields_set}
    return Job(
        prompts=prompts,
        sampling=sampling | {"logprob_token_ids": fields.logprob_token_ids or None},
        demand=demand,
        cache_salt=fields.cache_salt,
        n=fields.n,
        drawn=fields.drawn,
        max_tokens=fields.length,
        stop=fields.stop_strings,
        include_stop=fields.include_stop_str_in_output,
        skip_special_tokens=fields.skip_special_tokens,
        bad_words=fields.bad_words,
        banned_text=fields.banned_text,
        processors=[(each.name, each.args) for each in fields.logits_processors],
        logprobs=len(fields.logprob_token_ids or ()) or capped(fields.alternatives, counted_by),
        prompt_logprobs=capped(fields.prompt_logprobs, "prompt_logprobs"),
    )


def _refuse_text_keys(bias: Mapping[int | str, float], pipeline: Pipeline) -> None:
    """llama.cpp takes them. Which tokens are meant is the user's to say, so the refusal shows those of the text."""
    if (text := next((key for key in bias if isinstance(key, str)), None)) is None:
        return
    ids, quoted = pipeline.prompts.within_text(text), json.dumps(text, ensure_ascii=False)
    works = json.dumps(dict.fromkeys(ids, max(-100, min(bias[text], 100))))
    tokens = "its token" if len(ids) == 1 else f"each of its {len(ids)} tokens, wherever that stands"
    advice = f'For {tokens}, send "logit_bias": {works}.'
    if bias[text] < 0:
        advice += f' To forbid the text, whichever tokens spell it, send "banned_text": [{quoted}].'
    raise InvalidRequest(f"logit_bias takes token ids, and {quoted} is text. {advice}", "logit_bias")


def chat_job(body: ChatRequest, pipeline: Pipeline) -> Job:
    demand = replace(tool_demand(body), thinking_budget=body.thinking_budget)
    return replace(job_of(body, [conversation_of(body)], demand, pipeline), token_healing=body.token_healing)


def count_tokens(body: ChatRequest, pipeline: Pipeline) -> int:
    """Of its prompt, which need not fit the context."""
    return len(pipeline.token_ids(chat_job(body, pipeline).prompts[0], must_fit=False))


def prompt_of(body: PromptOrMessages, pipeline: Pipeline) -> Prompt:
    if body.prompt is None:
        return conversation_of(body)
    if isinstance(body.prompt, str):
        return Text(body.prompt, body.add_special_tokens)
    pipeline.vocabulary.check_ids(body.prompt, "prompt")
    return body.prompt


def conversation_of(body: ChatRequest | PromptOrMessages | InputOrMessages) -> Conversation:
    messages, tools = [message.for_template() for message in body.messages], [tool.sent for tool in body.tools]
    options = body.add_generation_prompt, body.continue_final_message, body.add_special_tokens
    return Conversation(messages, tools, body.template_kwargs, *options)
