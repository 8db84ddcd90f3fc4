"""/tokenize and /detokenize, so that a client needs no copy of the tokenizer."""

from trueodds.engine.offload import offload
from trueodds.server.api.shared.jobs import prompt_of
from trueodds.server.encoding import Json, sliced
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.scoring import DetokenizeRequest, TokenizeRequest


async def tokenize(body: TokenizeRequest, caller: Caller, pipeline: Pipeline) -> Json:
    ids = await offload(caller.size, lambda: pipeline.token_ids(prompt_of(body, pipeline), must_fit=False, closed=True))
    reply = {"tokens": sliced(ids, list), "count": len(ids), "max_model_len": pipeline.plan.max_model_len}
    if body.return_token_strs:
        reply["token_strs"] = sliced(ids, lambda part: [pipeline.vocabulary.spellings[each] for each in part])
    return reply


async def detokenize(body: DetokenizeRequest, caller: Caller, pipeline: Pipeline) -> Json:
    await offload(caller.size, pipeline.vocabulary.check_ids, body.tokens, "tokens")
    return {"prompt": await offload(caller.size, pipeline.vocabulary.decode, body.tokens)}
