"""What a reply may hold. Its grammar and its parser are both made from this, so they agree."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from trueodds.server.structured.formats import THINK, CallFormat, Channels, Thinking, ThoughtFormat
from trueodds.server.structured.schemas.unquoted import ParameterTypes

# Where calls may stand: nowhere, after free text, in place of an answer that has a grammar, or alone.
Calling = Literal["never", "after_text", "or_answer", "only"]


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    thinking: Thinking = "never"
    thought: ThoughtFormat = THINK
    continued: bool = False  # The prompt ends inside the answer, after any header.
    calling: Calling = "never"
    call_format: CallFormat | None = None  # Set whenever the prompt describes tools, even if none may be called.
    tools: Mapping[str, ParameterTypes] = field(default_factory=dict)  # Those that may be called, by name.

    @property
    def channels(self) -> Channels | None:
        return self.thought.channels

    @property
    def markup(self) -> str:
        """All that the parser must see, though a tokenizer may hold parts of it as special tokens."""
        thought, channels = self.thought, self.channels
        markup = [thought.opener, thought.ending] if channels or self.thinking != "never" else []
        markup += [*channels.answers, channels.preamble] if channels else []
        markup += self.call_format.markup if self.call_format and self.calling != "never" else []
        return "\n".join(markup)
