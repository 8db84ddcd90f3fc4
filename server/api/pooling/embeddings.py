"""/v1/embeddings."""

from base64 import b64encode

from trueodds.engine import InvalidRequest
from trueodds.server.api.pooling.texts import named_inputs
from trueodds.server.api.pooling.vectors import envelope, framing_of, pool
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.pooling import EmbeddingsRequest

_NUMBERS_TO_AN_ENTRY = 16  # They take about as long to encode as one logprob with its token.


async def embeddings(body: EmbeddingsRequest, caller: Caller, pipeline: Pipeline) -> Json:
    framing, width = framing_of(pipeline), pipeline.engine.engine.vector_size
    if (body.dimensions or 0) > width:
        raise InvalidRequest(
            f"dimensions is {body.dimensions}, but this model's embeddings have {width}.", "dimensions"
        )
    if body.input_type and body.prompt_name is not None:
        raise InvalidRequest("Give either input_type or prompt_name.", "input_type")
    prompt = framing.prompt_named(body.prompt_name)
    if body.input_type:
        prompt = framing.prompt_for(query=body.input_type.endswith("query"))
        if not framing.pooling.prompts_in_use:
            caller.warning = "input_type changed nothing: the checkpoint states no prompts. Put its prefix in the text."
    vectors = await pool(named_inputs(body, prompt, pipeline), body, caller, pipeline)
    as_floats = body.encoding_format == "float"

    def entry(index: int) -> Json:
        vector = framing.pooling.finish(vectors[index], body.dimensions, body.normalize)
        shown = vector.tolist() if as_floats else b64encode(vector.astype("<f4").tobytes()).decode()
        return {"object": "embedding", "index": index, "embedding": shown}

    data = lazily(range(len(vectors)), entry, 1 + width // _NUMBERS_TO_AN_ENTRY)
    return envelope("embd", {"data": data}, caller, pipeline)
