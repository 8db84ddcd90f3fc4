"""The `input` or the `messages` of a request to embed or to classify."""

from functools import partial

from trueodds.engine import InvalidRequest
from trueodds.server.api.pooling.vectors import Named, check_count, framing_of
from trueodds.server.api.shared.jobs import conversation_of
from trueodds.server.pipeline.inputs import Input, Inputs
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.base import listed
from trueodds.server.wire.pooling import InputOrMessages

_OTHER_IDS = (
    "Are they another tokenizer's? LangChain's OpenAIEmbeddings sends OpenAI's, "
    "unless it is given check_embedding_ctx_length=False."
)


def named_inputs(body: InputOrMessages, prompt: str, pipeline: Pipeline) -> list[Named]:
    """`prompt` goes before each text."""
    if body.input is None:
        return [Named("messages", "messages", partial(_conversation, body, pipeline))]
    given = listed(body.input)
    check_count(len(given), "input", pipeline)
    framed = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set

    def read(item: str | list[int], inputs: Inputs) -> Input:
        return inputs.text(item, prompt, framed=framed) if isinstance(item, str) else _ids(item, body, pipeline, inputs)

    places = [f"input[{at}]" for at in range(len(given))] if given is body.input else ["input"]
    return [Named("input", place, partial(read, item)) for place, item in zip(places, given, strict=True)]


def _conversation(body: InputOrMessages, pipeline: Pipeline, inputs: Inputs) -> Input:
    _refuse_prompt(body)
    if pipeline.prompts.template is None or not pipeline.conventions.writes_messages:
        message = "This model has no chat template that writes them. Use input, or start it with --chat-template FILE."
        raise InvalidRequest(message, code="no_chat_template")
    return inputs.ids(pipeline.token_ids(conversation_of(body), must_fit=False, closed=True), framed=False)


def _ids(token_ids: list[int], body: InputOrMessages, pipeline: Pipeline, inputs: Inputs) -> Input:
    """Ids of another tokenizer would give a vector that looks like any other, so they must show whose they are."""
    _refuse_prompt(body)
    frame = framing_of(pipeline).single
    head, end = len(frame.opening), len(token_ids) - len(frame.closing)
    opened, closed = token_ids[:head] == frame.opening, end >= head and token_ids[end:] == frame.closing
    if opened and closed:  # So that a cut keeps the frame.
        found = inputs.ids(token_ids[head:end], framed=True)
    else:
        found = inputs.ids(token_ids, framed=body.add_special_tokens)
    pipeline.vocabulary.check_ids(found.token_ids, "It", _OTHER_IDS)  # `pool` names the input, and its field.
    if not (opened if head else closed) and "add_special_tokens" not in body.model_fields_set:
        raise InvalidRequest(
            f"The ids do not {f'begin with {frame.opening}' if head else f'end with {frame.closing}'}, as this model's "
            f"inputs do. {_OTHER_IDS} Otherwise send add_special_tokens: true to have those added, or false."
        )
    return found


def _refuse_prompt(body: InputOrMessages) -> None:
    for name in body.model_fields_set & {"prompt_name", "input_type"}:
        raise InvalidRequest(f"{name} is only for text in input.", name)
