"""/inference/v1/generate: token ids in and out, with the ids that could have been drawn."""

from dataclasses import replace

from trueodds.engine.offload import offload
from trueodds.server.api.shared.blame import renaming
from trueodds.server.api.shared.demands import answer_of
from trueodds.server.api.shared.envelope import Envelope
from trueodds.server.api.shared.jobs import job_of
from trueodds.server.api.shared.reply import Reply
from trueodds.server.encoding import Json, lazily, sliced
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.job import Job
from trueodds.server.pipeline.pipeline import Pipeline, Run
from trueodds.server.pipeline.records import Piece
from trueodds.server.structured.demand import Demand
from trueodds.server.wire.generate import GenerateRequest


async def generate(body: GenerateRequest, caller: Caller, pipeline: Pipeline) -> Reply:
    with renaming({"prompt": "token_ids"}):
        run = await pipeline.start(await offload(caller.size, _job, body, pipeline), caller)
    return await _GenerateView(body, run, pipeline).reply()


def _job(body: GenerateRequest, pipeline: Pipeline) -> Job:
    job, masked = job_of(body, [body.token_ids], Demand(answer_of(body)), pipeline), body.return_sampling_mask
    if masked is None:  # Without a filter, each mask would be nearly the whole vocabulary.
        own = pipeline.defaults | job.sampling
        filtered = own.get("top_k", 0) > 0 or own.get("top_p", 1) < 1 or own.get("min_p", 0) > 0
        masked = pipeline.config.return_sampling_mask and filtered
    return replace(job, sampling=job.sampling | {"sampling_mask": masked})


class _GenerateView(Envelope):
    id_prefix, whole_object, chunk_object = "generate", "generation", "generation"

    def __init__(self, body: GenerateRequest, run: Run, pipeline: Pipeline) -> None:
        super().__init__(body, run, pipeline)
        self.head["request_id"] = self.head["id"] if body.request_id is None else body.request_id
        self.logprobs = self.logprobs and replace(self.logprobs, as_ids=True, numbered=True)

    def whole(self, pieces: list[Piece]) -> Json:
        return {"choices": lazily(pieces, self._choice), **self._about_prompt(pieces[0])}

    def chunk(self, piece: Piece) -> Json:
        return {"choices": [self._choice(piece)], **(self._about_prompt(piece) if piece.first else {})}

    def _choice(self, piece: Piece) -> Json:
        return {
            "index": piece.index,
            "token_ids": [token.token_id for token in piece.tokens],
            "logprobs": self.logprobs and {"content": self.logprobs.chat(piece.tokens)},
            "sampling_mask": _masks(piece) if self.run.job.sampling["sampling_mask"] else None,
            **self.about_choice(piece),
        }

    def _about_prompt(self, piece: Piece) -> Json:
        return {"prompt_logprobs": self.prompt_logprobs and self.prompt_logprobs.prompt(piece.prompt_logprobs or ())}


def _masks(piece: Piece) -> object:
    masks = [mask for token in piece.tokens if token.logprobs and (mask := token.logprobs.sampling_mask) is not None]
    # An id is about a tenth of the work of a logprob's entry.
    return sliced(masks, lambda part: [mask.tolist() for mask in part], 1 + max(map(len, masks), default=0) // 10)
