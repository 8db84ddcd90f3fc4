"""What these routes share: the way from named inputs to their vectors, and what surrounds a reply."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trueodds.engine import InvalidRequest
from trueodds.engine.checkpoint.pooling import Vector
from trueodds.engine.offload import give_way
from trueodds.engine.request import POOLED, Request
from trueodds.server.api.shared.ids import new_key
from trueodds.server.api.shared.reply import usage_json
from trueodds.server.encoding import Json
from trueodds.server.pipeline.budget import paying
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.inputs import Framing, Input, Inputs
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.records import TextRules
from trueodds.server.wire.pooling import PoolingFields

_TOKEN_BYTES, _NUMBER_BYTES = 32, 8  # An id with its type; a vector's number, as it comes and as it is finished.
_INPUT_SIZE = 64  # An input takes as long as so many bytes of text, however short it is.


class Named(NamedTuple):
    """An input that is yet to be tokenized."""

    param: str
    place: str  # As a refusal names it: input[3].
    read: Callable[[Inputs], Input]


def framing_of(pipeline: Pipeline) -> Framing:
    assert pipeline.framing is not None  # The table of routes has seen to that.
    return pipeline.framing


def check_count(count: int, param: str, pipeline: Pipeline) -> None:
    pipeline.config.limits.check("max_choices", count, f"The number of inputs in {param}", param)


async def pool(
    named: Sequence[Named], fields: PoolingFields, caller: Caller, pipeline: Pipeline, work: int = 0
) -> list[Vector]:
    """No input runs unless all can. `work` is the text that is tokenized beyond the body's own, in characters."""
    inputs = Inputs(framing_of(pipeline), fields.truncate_prompt_tokens, fields.truncation_side)
    requests: list[Request] = []
    salt, vector_bytes = caller.salt(fields.cache_salt), pipeline.engine.engine.vector_size * _NUMBER_BYTES

    def read_all() -> Iterator[int]:
        for param, place, read in named:
            give_way()
            try:
                token_ids, types, first = read(inputs)
            except InvalidRequest as refusal:
                field = refusal.param if refusal.param in type(fields).own else param
                raise InvalidRequest(f"{place}: {refusal}", field, refusal.code) from None
            requests.append(caller.request(token_ids, POOLED, salt, pooled_from=first, token_types=types))
            yield len(token_ids) * _TOKEN_BYTES + vector_bytes

    await paying(caller.hold, caller.size + work + len(named) * _INPUT_SIZE, read_all())
    choices = await pipeline.submit(requests, TextRules(), caller.hold)
    caller.usage = choices.usage
    return await choices.vectors([it.place for it in named])


def envelope(prefix: str, content: Json, caller: Caller, pipeline: Pipeline) -> Json:
    """After `pool`."""
    assert caller.usage is not None
    head = {"id": f"{prefix}-{new_key(16)}", "object": "list", "created": int(time.time())}
    return head | pipeline.origin(caller).of_reply() | content | {"usage": usage_json(caller.usage)}
