"""/tokenize and /detokenize, so that a client needs no copy of the tokenizer."""

from trueodds.engine.offload import offload
from trueodds.server.api.shared.jobs import prompt_of
from trueodds.server.encoding import Json, lazily, sliced
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.scoring import DetokenizeRequest, TokenizeRequest

_COPIES_OF_TEXT = 12  # As bytes, as characters of up to four bytes, and as JSON with its escapes.


async def tokenize(body: TokenizeRequest, caller: Caller, pipeline: Pipeline) -> Json:
    ids = await offload(caller.size, lambda: pipeline.token_ids(prompt_of(body, pipeline), must_fit=False, closed=True))
    reply = {"tokens": sliced(ids, list), "count": len(ids), "max_model_len": pipeline.plan.max_model_len}
    spelled = lazily(ids, pipeline.vocabulary.spellings.__getitem__, 1) if body.return_token_strs else None
    return reply | {"token_strs": spelled}


async def detokenize(body: DetokenizeRequest, caller: Caller, pipeline: Pipeline) -> Json:
    size = await offload(caller.size, pipeline.vocabulary.text_bytes, body.tokens, "tokens")
    caller.hold.take(size * _COPIES_OF_TEXT)
    return {"prompt": await offload(max(size, caller.size), pipeline.vocabulary.decode, body.tokens)}
