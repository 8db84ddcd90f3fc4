"""/v1/rerank and /score: how well a document fits a query, by a cross-encoder or by two embeddings."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from trueodds.engine import InvalidRequest
from trueodds.engine.checkpoint.pooling import Similarity, Vector, dot
from trueodds.engine.offload import offload
from trueodds.server.api.pooling.vectors import Named, check_count, envelope, framing_of, pool
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.inputs import Inputs
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.softmax import sigmoid
from trueodds.server.wire.pooling import PairFields, RerankRequest, ScoreRequest

_SIMILARITIES: dict[Similarity, Callable[[Vector, Vector], float]] = {
    "cosine": lambda left, right: dot(left, right) / (math.sqrt(dot(left, left) * dot(right, right)) or 1.0),
    "dot": dot,
    "euclidean": lambda left, right: -math.sqrt(dot(left - right, left - right)),
    "manhattan": lambda left, right: -float(np.abs(left - right).sum(dtype=np.float64)),
}
_CHARACTERS_TO_AN_ENTRY = 1024

Side = tuple[str, str | Sequence[str]]  # A field's name, and its text or texts.


async def rerank(body: RerankRequest, caller: Caller, pipeline: Pipeline) -> Json:
    documents = [document.text for document in body.documents]
    scores = await _scores(("query", body.query), ("documents", documents), body, caller, pipeline)

    def result(index: int) -> Json:
        shown = {"document": {"text": documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **shown}

    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    weight = 1 + max(map(len, documents)) // _CHARACTERS_TO_AN_ENTRY
    return envelope("rerank", {"results": lazily(order, result, weight)}, caller, pipeline)


async def score(body: ScoreRequest, caller: Caller, pipeline: Pipeline) -> Json:
    scores = await _scores(("text_1", body.text_1), ("text_2", body.text_2), body, caller, pipeline)
    data = [{"index": index, "object": "score", "score": own} for index, own in enumerate(scores)]
    return envelope("score", {"data": data}, caller, pipeline)


async def _scores(first: Side, second: Side, fields: PairFields, caller: Caller, pipeline: Pipeline) -> list[float]:
    framing, queries, documents = framing_of(pipeline), _placed(*first, pipeline), _placed(*second, pipeline)
    pooling, times = framing.pooling, 1 if len(queries) == len(documents) else len(documents)
    if len(queries) not in (1, len(documents)):
        message = f"{first[0]} has {len(queries)} texts, and must have 1, or {len(documents)} as {second[0]} has."
        raise InvalidRequest(message, first[0])
    if pooling.labels:
        pairs = list(zip(queries * times, documents, strict=True))
        work = sum(len(query) + len(document) for (_, query), (_, document) in pairs) * framing.templates_pairs
        pipeline.config.limits.check("max_body_bytes", work, "The length of all the pairs", second[0])
        named = [
            Named(second[0], f"{place} with {its_place}", partial(Inputs.pair, query=query, document=document))
            for (its_place, query), (place, document) in pairs
        ]
        logits = [float(vector[0]) for vector in await pool(named, fields, caller, pipeline, work)]
        return list(map(sigmoid, logits)) if pooling.sigmoid_score and fields.use_activation else logits

    named = [
        Named(param, place, partial(Inputs.text, text=text, prompt=framing.prompt_for(query=is_query)))
        for param, side, is_query in ((first[0], queries, True), (second[0], documents, False))
        for place, text in side
    ]
    vectors = await pool(named, fields, caller, pipeline)

    def similarities() -> list[float]:
        own = list(map(pooling.finish, vectors))
        return list(map(_SIMILARITIES[pooling.similarity], own[: len(queries)] * times, own[len(queries) :]))

    return await offload(len(vectors) * len(vectors[0]), similarities)


def _placed(param: str, texts: str | Sequence[str], pipeline: Pipeline) -> list[tuple[str, str]]:
    """Each text after the name that a refusal gives it."""
    if isinstance(texts, str):
        return [(param, texts)]
    check_count(len(texts), param, pipeline)
    return [(f"{param}[{at}]", text) for at, text in enumerate(texts)]
