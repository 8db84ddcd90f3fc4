"""Chat templates in the manner of each family, with the refusals that the real ones have, and their calls."""

from dataclasses import replace

from trueodds.server.structured.formats import HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED, THOUGHT_FORMATS
from trueodds.server.structured.templates.spelling import spelled


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def written(call_format, *calls):
    """Calls, each a name and arguments, as the server itself would write them."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    if call_format.openers:
        return spelled(call_format, functions)
    (between,) = (it.ending for it in THOUGHT_FORMATS if it.channels and it.channels.call_format is call_format)
    return between.join(spelled(replace(call_format, openers=("",)), [function]) for function in functions)


def _template(call, before="", after="", check="", opening=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for message in messages %}" + check + "<|start_header_id|>{{ message.role }}<|end_header_id|>"
        "{% if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}{{ message.content }}"
        "{% if message.tool_calls %}" + before + "{% for call in message.tool_calls %}"
        "{% set name, arguments = call.function.name, call.function.arguments | tojson %}"
        + call
        + "{% endfor %}"
        + after
        + "{% endif %}<|turn|>{% endfor %}"
        "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>" + opening + "{% endif %}"
    )


_ONE_CALL = "{% if message.tool_calls | length > 1 %}{{ raise_exception('One call a turn.') }}{% endif %}"
_SHORT_ID = "{% if (message.tool_call_id or 'abcdefghi') | length != 9 %}{{ raise_exception('Bad id.') }}{% endif %}"
_THINKING = (
    "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
TEMPLATES = {
    HERMES: _template(
        '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments }}}\n</tool_call>', opening=_THINKING
    ),
    LLAMA: _template('{"name": "{{ name }}", "parameters": {{ arguments }}}', check=_ONE_CALL),
    MISTRAL_LIST: _template(
        '{"name": "{{ name }}", "arguments": {{ arguments }}}{{ "" if loop.last else ", " }}',
        before="[TOOL_CALLS][",
        after="]",
        check=_SHORT_ID,
    ),
    MISTRAL_NAMED: _template("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments }}", check=_SHORT_ID),
}
# A call to `dial`, as each family's models write it.
CALLS = {
    HERMES: '<tool_call>\n{"name": "dial", "arguments": {"level": %s}}\n</tool_call>',
    LLAMA: '<|python_tag|>{"name": "dial", "parameters": {"level": %s}}',
    MISTRAL_LIST: '[TOOL_CALLS][{"name": "dial", "arguments": {"level": %s}}]',
    MISTRAL_NAMED: '[TOOL_CALLS]dial[ARGS]{"level": %s}',
}
DIAL = {"name": "dial", "description": "Turns the dial.", "parameters": record(level={"enum": [1, 2, 3]})}
RING = {"name": "ring"}
