"""A call that a real template writes comes back from the parser, and passes the grammar."""

import json
import random
import re
from itertools import pairwise, takewhile

import pytest

from tests.server.structured.families import record
from tests.server.structured.published import SOURCES, published
from tests.server.structured.reading import grammar_for, read, shape_for
from tests.server.structured.vocabulary import matches
from trueodds.engine import InvalidRequest
from trueodds.server.text.prompts import Conversation

_TEXT = {"type": "string", "description": "A text."}
_STOP = {"$ref": "#/$defs/Stop"}
SCHEMAS = {
    "plan_trip": record(
        title=_TEXT,
        code=_TEXT,
        days={"type": "integer", "minimum": 1},
        budget={"type": "number"},
        by_train={"type": "boolean"},
        guide={"anyOf": [{"type": "string"}, {"type": "null"}]},
        start={"type": "string", "format": "date"},
        pace={"type": "string", "enum": ["slow", "fast"]},
        stops={"type": "array", "items": _STOP},
        extras={"type": "object"},
    )
    | {"$defs": {"Stop": record(town=_TEXT, coastal={"type": "boolean"}, nights={"type": ["integer", "null"]})}},
    "ping": {"type": "object", "properties": {}},
    "note": record(text=_TEXT),
}
TRIP = {
    "title": 'It\'s a "grand" tour, é 🦊\n  <b>&</b> {1: [2]}\n',
    "code": "007",
    "days": 3,
    "budget": -1.5e-07,
    "by_train": True,
    "guide": None,
    "start": "2028-02-29",
    "pace": "slow",
    "stops": [{"town": "L'Aquila", "coastal": False, "nights": None}, {"town": "true", "coastal": True, "nights": 2}],
    "extras": {"z": [], "a b": {"n": [1, "x"]}},
}
CALLS = {
    "every-type": [("plan_trip", TRIP)],
    "no-arguments": [("ping", {})],
    "several": [("note", {"text": ""}), ("ping", {}), ("note", {"text": " 12 "})],
    "code": [("note", {"text": "print('a', \"b\") # C:\\new"})],
}
# These write a string between quotes and escape nothing, so that no reader can tell where it ends.
AMBIGUOUS = {"code": {"lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl_v2"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Helps.", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ASKED = {"role": "user", "content": "Hi"}
_ENDS_A_TURN = re.compile(
    r"<\|(eos|im_end|eot_id|eot|call|observation|content_model_end_sampling)\|>|<\|end\|>(?!<\|start)|<\|tool_response>|<turn\|>"
    r"|<｜end▁of▁sentence｜>|\n?</assistant>"
)


def calling(calls, thought=None):
    listed = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed} | (
        {"reasoning_content": thought} if thought else {}
    )


def shows_tools_or_calls(name):
    """By the template alone."""
    for arguments in ({"text": "WRITTEN"}, '{"text": "WRITTEN"}'):
        try:
            prompt = published(name).prompts.render(Conversation([ASKED, calling([("note", arguments)])], TOOLS))
        except InvalidRequest:
            continue
        if "WRITTEN" in prompt or "plan_trip" in prompt:
            return True
    return False


def reply_of(name, calls):
    """What the template writes for the calls after its generation prompt, and whether that begins in a thought."""
    model = published(name)
    # DeepSeek V3.1, whose switch has the other name, writes calls only with thinking off.
    variables = {"enable_thinking": model.renderer.conventions.thinking_switch != "thinking"}
    asking = model.renderer.token_ids(Conversation([ASKED], TOOLS, variables))
    whole = model.renderer.token_ids(Conversation([ASKED, calling(calls, "Hm.")], TOOLS, variables, False))
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(asking, whole, strict=False))))
    before, reply = model.tokenizer.decode(whole[:shared]), model.tokenizer.decode(whole[shared:])
    thought = model.renderer.conventions.thought
    return _ENDS_A_TURN.split(reply)[0], thought.state_after(before) if thought else "never"


def comes_back(name, calls):
    conventions = published(name).renderer.conventions
    reply, thinking = reply_of(name, calls)
    if conventions.call_format.name in ("llama", "harmony"):  # Their models make one call a turn.
        calls = calls[:1]
    shape = shape_for(conventions.call_format, SCHEMAS, thinking=thinking, thought=conventions.thought)
    whole, source = read(shape, [reply]), random.Random(0)
    for count in (1, 3, 20, len(reply)):
        cuts = sorted(source.sample(range(len(reply)), min(count, len(reply))))
        assert read(shape, [reply[start:end] for start, end in pairwise([0, *cuts, None])]) == whole
    assert whole[0] in ("Hm.", "") and whole[1] == "", reply
    assert [(function, json.loads(arguments)) for function, arguments in whole[2]] == calls, reply
    for model in (published(name), published(name, marker_tokens=False)):
        assert matches(grammar_for(model.compiler, shape, SCHEMAS), model.tokenizer, reply), reply


def test_the_templates_are_there():
    assert len(SOURCES) > 100


@pytest.mark.parametrize("name", SOURCES)
def test_a_call_comes_back(name):
    if not published(name).renderer.conventions.knows_tools:
        assert not shows_tools_or_calls(name)
        return
    for case, calls in CALLS.items():
        if name in AMBIGUOUS.get(case, ()):
            with pytest.raises((AssertionError, ValueError)):
                comes_back(name, calls)
        else:
            comes_back(name, calls)
