"""What a dialect returns, and the usage in it."""

from collections.abc import AsyncIterable, Callable, Iterable
from typing import Literal, NamedTuple

from trueodds.server.encoding import Json
from trueodds.server.pipeline.caller import Usage


class Stream(NamedTuple):
    batches: AsyncIterable[Iterable[Json]]  # Of events. Each batch is one write.
    close: Callable[[], None]  # To be called however the stream ends.
    named: bool = False  # Each event is announced by its "type", and no `[DONE]` follows.


Reply = Json | Stream  # The JSON may hold `sliced` parts.


def usage_json(usage: Usage, words: Literal["prompt", "chat", "input"] = "prompt", written: int = 0) -> Json:
    """With `prompt_tokens` as completions and chat have it, or `input_tokens` and cache writes as Responses has."""
    read, made, cached = usage.prompt_tokens, usage.completion_tokens, {"cached_tokens": usage.cached_tokens}
    reasoning = {"reasoning_tokens": usage.reasoning_tokens}
    if words != "input":
        return {
            "prompt_tokens": read,
            "completion_tokens": made,
            "total_tokens": read + made,
            "prompt_tokens_details": cached,
            **({"completion_tokens_details": reasoning} if words == "chat" else {}),
        }
    return {
        "input_tokens": read,
        "input_tokens_details": cached | {"cache_write_tokens": written},
        "output_tokens": made,
        "output_tokens_details": reasoning,
        "total_tokens": read + made,
    }
