"""Whatever a real template would do with a conversation, all of it reaches the prompt."""

import json
import random

import pytest

from tests.server.structured.families import DIAL, RING
from tests.server.structured.published import SOURCES, published
from trueodds.engine import InvalidRequest
from trueodds.server.text.prompts import Conversation

TOOLS = [{"type": "function", "function": function} for function in (DIAL, RING)]
CONVERSATIONS = 25
each_template = pytest.mark.parametrize("name", SOURCES)


def conversation(source):
    """Any order of roles, sensible or not, and the words that the prompt must hold."""
    words, messages = [], []

    def word():
        words.append(f"W{len(words)}{source.randrange(10**6)}W")
        return words[-1]

    def call(number):
        arguments = source.choice([json.dumps({"level": "%s"}), json.dumps(["%s"]), '{"level": "%s'])
        function = {"name": "dial", "arguments": arguments % word()}
        return {"id": f"call_{len(messages)}_{number}", "type": "function", "function": function}

    roles = source.choices(["system", "user", "assistant", "calls", "tool"], [3, 5, 2, 3, 0.3], k=source.randint(1, 6))
    for role in roles:
        message = {"role": role.replace("calls", "assistant"), "content": ""}
        if role != "calls" or source.random() < 0.5:
            message["content"] = word()
        if message["role"] == "assistant" and source.random() < 0.5:
            message["reasoning_content"] = "An earlier thought."
        messages.append(message)
        if role == "calls":
            message["tool_calls"] = [call(number) for number in range(source.randint(1, 3))]
            answered = source.sample(message["tool_calls"], len(message["tool_calls"]) - (source.random() < 0.1))
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": word()} for each in answered]
    tools = source.choice([None, TOOLS])
    return Conversation(messages, tools), words + (["dial", "ring"] if tools else [])


@each_template
def test_every_text_reaches_the_prompt_or_the_request_is_refused(name):
    source = random.Random(name)
    for _ in range(CONVERSATIONS):
        chat, words = conversation(source)
        try:
            prompt = published(name).prompt(chat)
        except InvalidRequest:
            roles = [message["role"] for message in chat.messages if message["role"] != "system"]
            assert roles[:1] == ["assistant"], chat  # Some templates insist that the user speaks first.
        else:
            assert [word for word in words if word not in prompt] == [], (chat, prompt)


@each_template
def test_a_coding_agent_s_conversation_is_served_in_order(name):
    call = {"id": "call_1", "type": "function", "function": {"name": "dial", "arguments": '{"level": "ARGUMENT"}'}}
    messages = [
        {"role": "system", "content": "INSTRUCTIONS"},
        {"role": "system", "content": "PERMISSIONS"},
        {"role": "user", "content": "ENVIRONMENT"},
        {"role": "user", "content": "TASK"},
        {"role": "assistant", "content": "PLAN", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "OUTCOME"},
        {"role": "assistant", "content": "REPORT"},
        {"role": "system", "content": "CHANGE"},
        {"role": "user", "content": "THANKS"},
    ]
    prompt = published(name).prompt(Conversation(messages, TOOLS))
    assert [it for it in ("ARGUMENT", *(message["content"] for message in messages)) if prompt.count(it) != 1] == []
    places = [prompt.index(message["content"]) for message in messages if message["role"] != "system"]
    assert places == sorted(places)


@each_template
def test_an_ordinary_chat_is_the_template_s_own(name):
    chat = Conversation([{"role": role, "content": f"{role} speaks"} for role in ("user", "assistant", "user")])
    assert published(name).prompt(chat) == published(name).prompts.render(chat)


@each_template
def test_no_effort_leaves_no_thought_open(name):
    model, asked = published(name), [{"role": "user", "content": "Hi"}]
    conventions, prompt = (
        model.renderer.conventions,
        model.prompt(Conversation(asked, None, {"reasoning_effort": "none"})),
    )
    if conventions.thought is None:
        assert prompt == model.prompt(Conversation(asked))
    elif conventions.thought.state_after(prompt) != "never":  # Then the template has a switch, and it is off.
        assert conventions.thought.state_after(prompt) == "optional"
        assert prompt != model.prompt(Conversation(asked, None, {"reasoning_effort": "high"}))
        assert conventions.thinking_switch or conventions.no_effort == "obeyed"


@pytest.mark.parametrize("name", ["lfm2", "phi4_mini", "deepseek_r1_distill", "deepseekv3"])
def test_markup_that_the_server_writes_is_tokens_and_a_user_s_is_text(name):
    model = published(name)
    opener = model.renderer.conventions.call_format.openers[0]

    def openers(text):
        function = {"name": "dial", "arguments": json.dumps({"level": text})}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        return model.renderer.token_ids(Conversation(messages)).count(model.tokenizer.convert_tokens_to_ids(opener))

    assert openers("Hi") == openers(opener) == 1
