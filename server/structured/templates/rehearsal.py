"""Finds out whether a template writes all of a conversation, by rendering it with a tag in place of each text."""

import re
import secrets
from collections.abc import Callable
from dataclasses import replace

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.text.prompts import ROLES, Conversation

# Digits pass unchanged through whatever a template does to a string.
_MARK = str(10**19 + secrets.randbelow(10**19))
_TAG = re.compile(rf"{_MARK}([0-9]{{8}})")
_MAX_CUSTOM_ROLES = 16  # Each costs a rendering.


class Rehearsal:
    def __init__(self, chat: Conversation) -> None:
        self._places: list[str] = []  # What each tag stands for.
        self._turns: list[int | None] = []  # Its turn, where templates have no reason to move it.
        self._names = [tool["function"]["name"] for tool in (chat.tools[0], chat.tools[-1])] if chat.tools else []
        self._roles = dict.fromkeys(message["role"] for message in chat.messages if message["role"] not in ROLES)
        if len(self._roles) > _MAX_CUSTOM_ROLES:
            raise InvalidRequest(f"A conversation may have {_MAX_CUSTOM_ROLES} roles of its own at most.", "messages")
        messages, turn = [], 0
        for index, message in enumerate(chat.messages):
            # Results share a turn, since templates sort them by their calls.
            turn += not (message["role"] == "tool" and index and chat.messages[index - 1]["role"] == "tool")
            messages.append(self._tagged(message, f"messages[{index}]", None if message["role"] == "system" else turn))
        self.chat = replace(chat, messages=messages)

    def fault(self, render: Callable[[Conversation], str]) -> str | None:
        """What the template leaves out or moves, if anything."""
        prompt = render(self.chat)
        written = dict.fromkeys(int(number) for number in _TAG.findall(prompt))
        if missing := [place for number, place in enumerate(self._places) if number not in written]:
            return f"leaves out {missing[0]}"
        if unnamed := [name for name in self._names if name not in prompt]:
            return f"leaves out the tool {unnamed[0]}"
        for role in self._roles:
            if self._with_role_renamed(render, role) == prompt:
                return f"does not know the role {role!r}, and would take it for another"
        turns = [turn for number in written if (turn := self._turns[number]) is not None]
        return None if turns == sorted(turns) else "changes the order of the messages"

    def _with_role_renamed(self, render: Callable[[Conversation], str], role: str) -> str | None:
        messages = [{**it, "role": _MARK} if it["role"] == role else it for it in self.chat.messages]
        try:
            return render(replace(self.chat, messages=messages))
        except InvalidRequest:
            return None

    def _tagged(self, message: Json, place: str, turn: int | None) -> Json:
        def tag(place: str, turn: int | None) -> str:
            self._places.append(place)
            self._turns.append(turn)
            return f"{_MARK}{len(self._places) - 1:08}"

        def tagged_call(index: int, call: Json) -> Json:
            text = tag(f"{place}.tool_calls[{index}]", None)
            sent = call["function"]["arguments"]
            arguments = {"key": text} if isinstance(sent, dict) else text if isinstance(sent, str) else [text]
            return {**call, "function": {**call["function"], "arguments": arguments}}

        tagged = {**message, "content": message["content"] and tag(place, turn)}
        if "tool_calls" in message:
            tagged["tool_calls"] = [tagged_call(*each) for each in enumerate(message["tool_calls"])]
        return tagged
