"""A conversation as a prompt that holds all of it, whatever the chat template would have dropped."""

import hashlib
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic_core import from_json

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.structured.templates.conventions import Conventions
from trueodds.server.structured.templates.rehearsal import Rehearsal
from trueodds.server.structured.templates.repairs import (
    REPAIRS,
    Repair,
    calls_as_text,
    results_as_text,
    tools_as_text,
    with_arguments,
)
from trueodds.server.text.prompts import Conversation, Prompts

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class Renderer:
    def __init__(self, prompts: Prompts) -> None:
        self.conventions = conventions = Conventions.probe(prompts)
        self._prompts = prompts
        can: dict[Repair, object] = {
            tools_as_text: conventions.takes_tools,
            calls_as_text: conventions.writes_calls,
            results_as_text: conventions.knows_tools,
        }
        self._always = {repair for repair, able in can.items() if not able}

    def token_ids(self, chat: Conversation, *, must_fit: bool = True, closed: bool = False) -> list[int]:
        chat = _with_result_names(with_arguments(replace(chat, tools=chat.tools or None), _parsed))
        render = partial(self._render, self._repairs_for(chat))
        return self._prompts.chat(chat, render, must_fit=must_fit, closed=closed)

    def _repairs_for(self, chat: Conversation) -> set[Repair]:
        """The mildest ones with which the template writes every message, and none that it can do without."""
        rehearsal, repairs = Rehearsal(chat), set(self._always)
        if not self.conventions.writes_messages or (fault := self._fault(rehearsal, repairs)) is None:
            return repairs
        for repair in REPAIRS:
            if repair not in repairs and self._changes(rehearsal.chat, repairs, repair):
                repairs.add(repair)
                if self._fault(rehearsal, repairs) is None:
                    break
        else:
            if isinstance(fault, InvalidRequest):  # The conversation itself will show whether the tags were the cause.
                return self._always
            raise InvalidRequest(f"This model's chat template {fault}, however the messages are arranged.", "messages")
        for earlier in reversed(REPAIRS[: REPAIRS.index(repair)]):
            if earlier in repairs - self._always and self._fault(rehearsal, repairs - {earlier}) is None:
                repairs.remove(earlier)
        return repairs

    def _fault(self, rehearsal: Rehearsal, repairs: set[Repair]) -> str | InvalidRequest | None:
        try:
            return rehearsal.fault(partial(self._render, repairs))
        except InvalidRequest as refusal:
            return refusal

    def _changes(self, chat: Conversation, repairs: set[Repair], another: Repair) -> bool:
        return self._repaired(chat, repairs) != self._repaired(chat, repairs | {another})

    def _repaired(self, chat: Conversation, repairs: Collection[Repair]) -> Conversation:
        for repair in REPAIRS:
            chat = repair(chat, self.conventions.call_format) if repair in repairs else chat
        return chat

    def _render(self, repairs: Collection[Repair], chat: Conversation) -> str:
        conventions, chat = self.conventions, self._repaired(chat, repairs)
        if conventions.arguments_as_text:
            chat = with_arguments(chat, lambda it: it if isinstance(it, str) else json.dumps(it, ensure_ascii=False))
        if conventions.call_format.short_ids:
            chat = replace(chat, messages=list(map(_with_short_ids, chat.messages)))
        if chat.tools and conventions.takes_tools == "message":
            chat = _with_tools_in_a_message(chat, chat.tools)
        prompt = self._prompts.render(replace(chat, template_kwargs=self._with_switch(chat.template_kwargs)))
        if chat.add_generation_prompt and chat.template_kwargs.get("reasoning_effort") == "none":
            return prompt + self._no_thought(prompt)
        return prompt

    def _with_switch(self, variables: Json) -> Json:
        """Templates have several names for whether to think."""
        effort, switch = variables.get("reasoning_effort"), self.conventions.thinking_switch
        thinks = variables.get("enable_thinking", None if effort is None else effort != "none")
        if effort == "none" and self.conventions.no_effort == "refused":
            variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        return variables if switch is None or thinks is None else {switch: thinks} | variables

    def _no_thought(self, prompt: str) -> str:
        """Where the template cannot turn thinking off, the prompt ends in an empty thought."""
        conventions = self.conventions
        if (thought := conventions.thought) is None or (state := thought.state_after(prompt)) == "never":
            return ""
        if state == "open":
            return f"\n{thought.ending}\n\n" if prompt.endswith("\n") else thought.ending
        if conventions.thinking_switch or conventions.no_effort == "obeyed":
            return ""
        return thought.empty


def _parsed(arguments: object) -> object:
    if isinstance(arguments, str):
        # A call that was cut short, or that the model got wrong, is shown as its text.
        with suppress(ValueError):
            return from_json(arguments or "{}")  # Unlike json.loads, it refuses lone surrogates and deep nesting.
    return arguments


def _with_result_names(chat: Conversation) -> Conversation:
    names: dict[str, str] = {}
    messages = []
    for message in chat.messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        known = message["role"] == "tool" and message.get("tool_call_id") in names
        messages.append({"name": names[message["tool_call_id"]], **message} if known else message)
    return replace(chat, messages=messages)


def _with_short_ids(message: Json) -> Json:
    def short(call_id: str) -> str:
        return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return {**message, "tool_call_id": short(message.get("tool_call_id", ""))}
    return message


def _with_tools_in_a_message(chat: Conversation, tools: list[Json]) -> Conversation:
    blank = [] if chat.messages[0]["role"] == "system" else [{"role": "system", "content": ""}]
    first, *others = blank + chat.messages
    listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return replace(chat, messages=[{**first, "tools": listed}, *others], tools=None)
