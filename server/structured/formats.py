"""How model families spell tool calls and reasoning. The parser, the grammar and the prompt all follow this data.

In markup, a newline is a gap that may hold whitespace or nothing, and `$name`, `$id` and `$key` are holes.
"""

import re
from dataclasses import dataclass
from typing import Literal

# "open": the prompt ends inside a thought. "optional": the reply may begin with one.
Thinking = Literal["never", "optional", "open"]

GAP = "\n"
_SEGMENT = re.compile(r"(\n)\n*|(\$(?:name|id|key))")


def segments(markup: str) -> list[str]:
    """Its gaps, its holes and the literal text between them."""
    return [segment for segment in _SEGMENT.split(markup) if segment]


@dataclass(frozen=True)
class Notation:
    """How values are written, where that differs from JSON. JSON itself is always read too."""

    python: bool = False  # Also 'text', True, False and None.
    fence: str = ""  # Stands around a string, in which nothing is escaped. Keys have none.


JSON, PYTHON, FENCED = Notation(), Notation(python=True), Notation(fence='<|"|>')


@dataclass(frozen=True, kw_only=True)
class Fields:
    """Arguments that are written one by one: `key` value `end`, with `separator` between them."""

    key: str
    end: str = ""  # Where there is one, a string has no quotes, and the schema tells it from other values.
    separator: str = GAP
    padding: str = ""  # On both sides of a value.
    typed_key: str = ""  # In place of `key`, for a value that is no string.
    key_character: str = r'[^\n<>"]'


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A block of calls is: an opener, `begin`, call (`separator` call)*, `end`. Without a separator, blocks repeat.

    A call is one of `heads`, its arguments, and `tail`. Without heads it is `{"name": ..., arguments_key: {...}}`.
    """

    name: str
    openers: tuple[str, ...] = ()  # There are none where each call is a message of its own.
    begin: str = ""
    separator: str = ""
    end: str = ""
    heads: tuple[str, ...] = ()
    stray_heads: tuple[str, ...] = ()  # Read, but never offered by a grammar.
    tail: str = ""
    arguments_key: str = "arguments"
    notation: Notation | None = None  # None is JSON with keys in the schema's order, passed on as it is written.
    fields: Fields | None = None
    bare: bool = False  # At the start of a reply, the opener may be left out.
    short_ids: bool = False  # The template takes only ids of nine letters and digits.
    stop: str = ""  # The token with which the model waits for results.
    hint: str = ""  # What marks the source of a template that is made for this format but writes no calls.

    @property
    def markup(self) -> list[str]:
        fields = (self.fields.key, self.fields.end, self.fields.typed_key) if self.fields else ()
        fence = self.notation.fence if self.notation else ""
        return [*self.openers, self.begin, self.end, *self.heads, *self.stray_heads, self.tail, *fields, fence]


def _json_list(name: str, *openers: str, closer: str = "", hint: str = "", short_ids: bool = False) -> CallFormat:
    return CallFormat(
        name=name, openers=openers, begin="[", separator=",", end=f"]{closer}", hint=hint, short_ids=short_ids
    )


def _deepseek(name: str, head: str, tail: str = "", hint: str = "") -> CallFormat:
    return CallFormat(
        name=name,
        openers=("<｜tool▁calls▁begin｜>",),
        heads=(f"<｜tool▁call▁begin｜>{head}",),
        tail=f"{tail}<｜tool▁call▁end｜>",
        separator=GAP,
        end="<｜tool▁calls▁end｜>",
        hint=hint,
    )


def _dsml(name: str, block: str, space: str = "") -> CallFormat:
    key = f'<｜DSML｜{space}parameter name="$key" string="%s">'
    return CallFormat(
        name=name,
        openers=(f"<｜DSML｜{space}{block}>",),
        begin=GAP,
        heads=(f'<｜DSML｜{space}invoke name="$name">\n',),
        fields=Fields(key=key % "true", typed_key=key % "false", end=f"</｜DSML｜{space}parameter>"),
        notation=JSON,
        tail=f"\n</｜DSML｜{space}invoke>",
        separator=GAP,
        end=f"\n</｜DSML｜{space}{block}>",
    )


_CONTENT_TYPES = (" json", " <|constrain|>json", "<|constrain|>json", "")  # In the header of a Harmony message.
_KEYWORDS = Fields(key="$key=", separator=",", key_character=r"[^\s\x00-\x1f=,()\[\]]")

HERMES = CallFormat(name="hermes", openers=("<tool_call>",), begin=GAP, end="\n</tool_call>", hint="<tool_call>")
LLAMA = CallFormat(name="llama", openers=("<|python_tag|>",), separator=";", arguments_key="parameters", bare=True)
MISTRAL_LIST = _json_list("mistral-list", "[TOOL_CALLS]", short_ids=True)
MISTRAL_NAMED = CallFormat(
    name="mistral-named",
    openers=("[TOOL_CALLS]",),
    heads=("$name[ARGS]",),
    stray_heads=("$name[CALL_ID]$id[ARGS]", "$name[CALL_ID]$id", "$name"),
    short_ids=True,
)
# Granite 3.1's template asks for the first opener, and its models write the second.
GRANITE = _json_list("granite", "<|tool_call|>", "<tool_call>", hint="<|tool_call|>")
PHI = _json_list("phi-4-mini", "<|tool_call|>", closer="<|/tool_call|>", hint="<|/tool|>")
QWEN_XML = CallFormat(
    name="qwen-xml",
    openers=("<tool_call>",),
    begin=GAP,
    heads=("<function=$name>\n",),
    fields=Fields(key="<parameter=$key>", end="</parameter>", padding="\n"),
    notation=PYTHON,
    tail="\n</function>",
    end="\n</tool_call>",
)
GLM = CallFormat(
    name="glm",
    openers=("<tool_call>",),
    heads=("$name\n",),
    fields=Fields(key="<arg_key>$key</arg_key>\n<arg_value>", end="</arg_value>"),
    notation=JSON,
    end="\n</tool_call>",
    stop="<|observation|>",
)
GEMMA = CallFormat(
    name="gemma-4",
    openers=("<|tool_call>",),
    heads=("call:$name",),
    notation=FENCED,
    end="<tool_call|>",
    stop="<|tool_response>",
)
LFM2 = CallFormat(
    name="lfm2",
    openers=("<|tool_call_start|>",),
    begin="[",
    heads=("$name(",),
    fields=_KEYWORDS,
    notation=PYTHON,
    tail=")",
    separator=",",
    end="]<|tool_call_end|>",
    hint="List of tools: ",
)
OLMO = CallFormat(
    name="olmo-3",
    openers=("<function_calls>",),
    heads=("$name(",),
    fields=_KEYWORDS,
    notation=PYTHON,
    tail=")",
    separator=GAP,
    end="</function_calls>",
)
HARMONY = CallFormat(
    name="harmony",
    heads=tuple(
        f"{place}{kind}<|message|>"
        for kind in _CONTENT_TYPES
        for place in ("to=functions.$name<|channel|>commentary", "<|channel|>commentary to=functions.$name")
    ),
    stray_heads=tuple(
        f"{place}\n{kind}<|message|>"
        for place in ("to=functions.$name\n<|channel|>$id", "<|channel|>$id to=functions.$name")
        for kind in ("<|constrain|>$id", "<|channel|>$id\n$id", "$id", "")
    ),
    stop="<|call|>",
)
MUSE = CallFormat(
    name="muse",
    heads=('to=$name<|message|><atem:function_calls>\n<atem:invoke name="$name">\n',),
    fields=Fields(key='<atem:parameter name="$key">', end="</atem:parameter>"),
    notation=JSON,
    tail="\n</atem:invoke>\n</atem:function_calls>",
)
INKLING = CallFormat(
    name="inkling",
    heads=('$name<|content_invoke_tool_json|>{"name":\n"$name",\n"args":\n',),
    notation=JSON,
    tail="}",
)
CALL_FORMATS = (
    *(GRANITE, PHI, HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED, QWEN_XML, GLM, GEMMA, LFM2, OLMO),
    _deepseek("deepseek-v3", "function<｜tool▁sep｜>$name\n```json\n", "\n```", hint="<｜tool▁calls▁begin｜>"),
    _deepseek("deepseek-v3.1", "$name<｜tool▁sep｜>"),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    _dsml("deepseek-v4.1", "calls", " "),
    *(HARMONY, MUSE, INKLING),
)


@dataclass(frozen=True, kw_only=True)
class Channels:
    """A reply of several messages, each a thought, a text or a call. The thought's closer ends any of them."""

    start: str  # Begins each message but the first, whose start is in the prompt.
    answers: tuple[str, ...]  # Headers of the text that ends a reply.
    preamble: str  # The header of text that calls follow.
    call_format: CallFormat
    one_call: bool = False  # A call ends the reply.


@dataclass(frozen=True)
class ThoughtFormat:
    opener: str
    closer: str
    channels: Channels | None = None
    lead: str = ""  # What templates write before the opener.

    @property
    def ending(self) -> str:
        """All that comes between a thought and what follows it."""
        return self.closer + (self.channels.start if self.channels else "")

    @property
    def empty(self) -> str:
        return self.lead + self.opener + self.ending

    def state_after(self, prompt: str) -> Thinking:
        if (prompt := prompt.rstrip()).endswith(self.opener):
            return "open"
        # A message's closer ends the user's turn too, so there it takes a whole empty thought.
        return "never" if prompt.endswith(self.empty if self.channels else self.closer) else "optional"


THINK = ThoughtFormat("<think>", "</think>")
# What may come before a thought. They are few, so that a reply of only whitespace is not held back.
THOUGHT_LEADS = ("", " ", "\n", "\n\n")
THOUGHT_FORMATS = (
    ThoughtFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        Channels(
            start="<|start|>assistant",
            answers=tuple(f"<|channel|>final{kind}<|message|>" for kind in _CONTENT_TYPES[::-1]),
            preamble="<|channel|>commentary<|message|>",
            call_format=HARMONY,
            one_call=True,
        ),
    ),
    ThoughtFormat(
        "to=self<|message|>",
        "<|eom|>",
        Channels(
            start="<|start|>assistant",
            answers=("to=user<|message|>", "<|message|>"),
            preamble="to=commentary<|message|>",
            call_format=MUSE,
        ),
        lead=" ",
    ),
    ThoughtFormat(
        "<|content_thinking|>",
        "<|end_message|>",
        Channels(
            start="<|message_model|>", answers=("<|content_text|>",), preamble="<|content_text|>", call_format=INKLING
        ),
    ),
    ThoughtFormat("<|channel>thought", "<channel|>"),
    THINK,
    ThoughtFormat("[THINK]", "[/THINK]"),
)
