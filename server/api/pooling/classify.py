"""/classify, for classifiers and reward models."""

from trueodds.server.api.pooling.texts import named_inputs
from trueodds.server.api.pooling.vectors import envelope, framing_of, pool
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.softmax import normalised, sigmoid
from trueodds.server.wire.pooling import ClassifyRequest


async def classify(body: ClassifyRequest, caller: Caller, pipeline: Pipeline) -> Json:
    framing = framing_of(pipeline)
    labels, kind = framing.pooling.labels, framing.pooling.probabilities if body.use_activation else None
    vectors = await pool(named_inputs(body, framing.prompt_named(body.prompt_name), pipeline), body, caller, pipeline)

    def entry(index: int) -> Json:
        logits = vectors[index].tolist()
        probs = normalised(logits) if kind == "softmax" else list(map(sigmoid, logits)) if kind else logits
        label = labels[logits.index(max(logits))]
        return {"index": index, "label": label, "probs": probs, "logits": logits, "num_classes": len(labels)}

    data = lazily(range(len(vectors)), entry, len(labels))
    return envelope("classify", {"data": data}, caller, pipeline)
