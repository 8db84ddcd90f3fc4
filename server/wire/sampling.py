"""The fields that chat and completions share. `SamplingParams` checks their ranges."""

import re
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from trueodds.engine import ALL_LOGPROBS, InvalidRequest, LogprobsMode
from trueodds.server.encoding import Json
from trueodds.server.wire.base import Integer, Items, TokenIds, WireModel, one_of
from trueodds.server.wire.foreign import FOREIGN_FIELDS, WRAPPERS

_DECIMAL_ID = re.compile(r"0|[1-9][0-9]{0,9}")
_SHORT_TEXT = re.compile(r"(?!\s*[-+]?[0-9][0-9.]*\s*$).{1,100}", re.DOTALL)  # And no id that is written oddly.


def _bias_by_id(bias: object) -> dict[int | str, float]:
    """A key that is text stays so, to be refused where the tokenizer can show its ids."""
    if not isinstance(bias, dict):
        raise ValueError('Input should be an object that maps token ids to numbers, as in {"2644": 5}')
    by_id: dict[int | str, float] = {}
    for key, value in bias.items():
        if not (is_id := _DECIMAL_ID.fullmatch(str(key))) and not _SHORT_TEXT.fullmatch(key):
            raise ValueError(f"The key {key!r} is not a token id in plain decimal digits")
        if type(value) not in (int, float):
            raise ValueError(f"The bias for token {key} should be a number from -100 to 100")
        by_id[int(key) if is_id else key] = value
    return by_id


def _distinct(token_ids: list[int]) -> list[int]:
    return list(dict.fromkeys(each for each in token_ids))  # A generator lets other threads run meanwhile.


def _countable(count: int) -> int:
    if count < ALL_LOGPROBS:
        raise ValueError("Input should be at least 0, or -1 for the whole vocabulary")
    return count


LogitBias = Annotated[dict[int | str, float], PlainValidator(_bias_by_id, json_schema_input_type=dict[str, float])]
DistinctIds = Annotated[TokenIds, AfterValidator(_distinct)]
Alternatives = Annotated[Integer, AfterValidator(_countable)]
Priority = Annotated[Integer, Field(ge=-(2**63), lt=2**63)]
ThinkingBudget = Annotated[Integer, Field(ge=-1)]
Logprobs = Annotated[bool | Integer, one_of("true, false or an integer"), AfterValidator(_countable)]


class ProcessorChoice(WireModel):
    # vLLM's way to name code, which a request cannot do here.
    unsupported: ClassVar = {"qualname": (), "kwargs": ({},)}

    name: str
    """One of those that `GET /v1/logits_processors` lists."""
    args: Json | None = None


class StreamOptions(WireModel):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    """End the stream with a chunk that has the usage and no choices."""
    continuous_usage_stats: bool = False
    """With `include_usage`: every chunk has its choice's usage so far."""


class SamplingFields(WireModel):
    """How one choice is drawn, and where it ends."""

    unsupported: ClassVar = {
        "chat_template": (),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "truncate_prompt_tokens": (),
        "prompt_embeds": (),
        "moderation": (),
        "watermarking": (False,),
        "repetition_detection": (),
        "thinking_token_budget": (-1,),
        "include_reasoning": (True,),
        "return_prompt_text": (False,),
        "kv_transfer_params": ({},),
        "vllm_xargs": ({},),
    }
    ignored = frozenset({"user", "metadata", "store", "service_tier", "safety_identifier"}) | {
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    }
    foreign, wrappers = FOREIGN_FIELDS, WRAPPERS

    model: str | None = None
    """Absent, the served name, its last path part, or an adapter's name."""
    cache_salt: str = ""
    """Requests share cached prefixes only if they have the same salt and API key."""
    priority: Priority = 0
    """Among one API key's requests, the lower goes first. It changes no result."""
    seed: Integer | None = None
    """Any int64. With a seed, the same request gives the same bits."""

    logit_bias: LogitBias = Field(default_factory=dict)
    """Token ids, and what to add to their logits, from -100 to 100."""
    repetition_penalty: float = 1.0
    """Divides the positive logits of tokens in the prompt or the output, and multiplies the others."""
    frequency_penalty: float = 0.0
    """From -2 to 2. Taken off a token's logit for each time that it is in the output."""
    presence_penalty: float = 0.0
    """From -2 to 2. Taken off the logit of each token that is in the output."""
    allowed_token_ids: DistinctIds | None = None
    """Only these tokens can be drawn."""
    bad_words: Items[str] = Field(default_factory=list)
    """The output never has the tokens of one of these words, with or without a space before it."""
    banned_text: Items[str] = Field(default_factory=list)
    """The reply never holds one of these strings, in any letter case, whichever tokens would spell it."""
    logits_processors: Items[ProcessorChoice] = Field(default_factory=list)
    """Applied in order, after the masks and before the temperature."""
    temperature: float = 1.0
    """From 0 to 2. Below 1e-5 it is greedy."""
    min_p: float = 0.0
    """Keeps tokens that have at least this share of the likeliest one's probability."""
    top_k: Integer = 0
    """Keeps this many of the likeliest tokens. 0 and -1 keep all."""
    top_p: float = 1.0
    """Keeps the shortest run of the likeliest tokens whose mass reaches this."""

    min_tokens: Integer = 0
    """Tokens to generate before an end-of-sequence, stop token or stop string can end the choice."""
    ignore_eos: bool = False
    """Go on after an end-of-sequence token."""
    stop: Annotated[str | Items[str], one_of("a string or a list of strings")] = Field(default_factory=list)
    """Text that ends the choice."""
    stop_token_ids: DistinctIds = Field(default_factory=list)
    """Tokens that end the choice."""
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the text."""

    logprobs_mode: Annotated[LogprobsMode, Field(strict=False)] | None = None
    """Where logprobs are taken. The server's default is `processed_logprobs`: the odds of the draw itself."""
    temp_scaled_logprobs: bool = False
    """FastDeploy's way to select `scaled_logprobs`."""
    top_p_normalized_logprobs: bool = False
    """FastDeploy's way to select `processed_logprobs`. It outranks `temp_scaled_logprobs`."""
    logprob_token_ids: DistinctIds | None = None
    """Report these tokens in place of the likeliest alternatives."""
    logprobs_detail: bool = False
    """Add each token's `id`, `rank`, `raw_logprob`, `entropy` and `kept`."""
    return_tokens_as_token_ids: bool = False
    """Spell the tokens in logprobs as `token_id:N`."""

    @model_validator(mode="after")
    def _one_logprobs_mode(self) -> Self:
        if self.top_p_normalized_logprobs:
            flag, mode = "top_p_normalized_logprobs", LogprobsMode.PROCESSED_LOGPROBS
        elif self.temp_scaled_logprobs:
            flag, mode = "temp_scaled_logprobs", LogprobsMode.SCALED_LOGPROBS
        else:
            return self
        if self.logprobs_mode not in (None, mode):
            raise InvalidRequest(f"{flag} selects {mode}, but logprobs_mode is {self.logprobs_mode}.", "logprobs_mode")
        self.logprobs_mode = mode
        return self

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class ChoiceFields(SamplingFields):
    """How many choices there are, and what the reply says of them."""

    n: Integer = Field(1, ge=1)
    """Choices for each prompt."""
    best_of: Integer | None = None
    """Draw this many choices, and return the `n` with the highest mean logprob."""
    max_tokens: Integer | None = Field(None, ge=0)
    """By default 16 in completions, and the rest of the context in chat. 0 is legal if the prompt is scored."""
    max_completion_tokens: Integer | None = Field(None, ge=0)
    """Another name for `max_tokens`, which it outranks."""
    logprobs: Logprobs = False
    """`true` reports each token's logprob. An integer adds that many alternatives, and -1 the whole vocabulary."""
    top_logprobs: Alternatives | None = None
    """The number of alternatives. It needs `logprobs`, and outranks a number there."""
    prompt_logprobs: Alternatives | None = None
    """Score the prompt, with this many alternatives. These logprobs are always raw."""
    return_token_ids: bool = False
    """Add `prompt_token_ids` and each choice's `token_ids`."""
    stream: bool = False
    """Send server-sent events."""
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    """What a stream says of the usage."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in ("top_logprobs", "logprob_token_ids", "logprobs_detail"):
            if self.logprobs is False and getattr(self, name):
                raise InvalidRequest(f"{name} needs logprobs to be on.", name)
        if self.drawn < self.n:
            raise InvalidRequest(f"best_of must be at least n ({self.n}).", "best_of")
        if self.drawn > self.n and self.stream:
            raise InvalidRequest("best_of above n cannot be streamed: the best are known only at the end.", "best_of")
        return self

    @property
    def drawn(self) -> int:
        """Sequences for each prompt."""
        return self.n if self.best_of is None else self.best_of

    @property
    def length(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        """As `SamplingParams.logprobs`: None is off."""
        if self.logprobs is False:
            return None
        if self.top_logprobs is not None:
            return self.top_logprobs
        return 0 if self.logprobs is True else self.logprobs
