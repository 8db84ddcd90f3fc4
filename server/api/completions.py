"""/v1/completions."""

from dataclasses import replace

from trueodds.engine.joined import Joined
from trueodds.engine.offload import offload
from trueodds.sampling.healing import Opening
from trueodds.server.api.shared.demands import answer_of
from trueodds.server.api.shared.envelope import Envelope
from trueodds.server.api.shared.jobs import job_of
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.api.shared.reply import Reply
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.job import Job
from trueodds.server.pipeline.pipeline import Pipeline, Tokenized
from trueodds.server.pipeline.records import Piece
from trueodds.server.structured.demand import Demand
from trueodds.server.text.decoder import Decoder
from trueodds.server.text.prompts import Text
from trueodds.server.text.vocabulary import Vocabulary
from trueodds.server.wire.completions import CompletionRequest

DEFAULT_MAX_TOKENS = 16


async def completions(body: CompletionRequest, caller: Caller, pipeline: Pipeline) -> Reply:
    job = await offload(caller.size, _job, body, pipeline)
    return await _CompletionView(body, await pipeline.start(job, caller), pipeline).reply()


def _job(body: CompletionRequest, pipeline: Pipeline) -> Job:
    prompts = [Text(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt for prompt in body.prompts]
    job = job_of(body, prompts, Demand(answer_of(body)), pipeline)
    return replace(job, default_max_tokens=DEFAULT_MAX_TOKENS, echo=body.echo, token_healing=body.token_healing)


class _CompletionView(Envelope):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, pieces: list[Piece]) -> Json:
        return {"choices": lazily(pieces, self._choice)}

    def chunk(self, piece: Piece) -> Json:
        return {"choices": [self._choice(piece)]}

    def _choice(self, piece: Piece) -> Json:
        prompt, view = self.run.prompts[piece.index // self.fields.n], self.logprobs
        choice: Json = {
            "index": piece.index,
            "text": prompt.echoed + piece.text if piece.first else piece.text,
            "logprobs": view and self._logprobs(view, prompt, piece),
            **self.about_choice(piece),
        }
        if piece.first:  # vLLM's clients read these, even if they did not ask.
            choice |= dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs"))
        if self.fields.return_token_ids:
            choice["token_ids"] = [token.token_id for token in piece.tokens]
            if piece.first:
                choice["prompt_token_ids"] = prompt.ids_under(piece.healing)
        if piece.first and (scores := self.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = scores.prompt(piece.prompt_logprobs or ())
        return choice

    def _logprobs(self, view: LogprobsView, prompt: Tokenized, piece: Piece) -> Json:
        token_ids = [token.token_id for token in piece.tokens]
        odds = [token.logprobs for token in piece.tokens]
        offsets = [len(prompt.echoed) + token.offset for token in piece.tokens]
        if piece.first and self.run.job.echo:
            scores = Joined([[None], piece.prompt_logprobs or (), odds])
            offsets = prompt.offsets + offsets
            if (healing := piece.healing) is not None:  # The first token is shown whole, from where it begins.
                least, backs = offsets[healing.kept - 1], _characters_back(view.vocabulary, healing.opening)
                offsets[healing.kept : len(prompt.offsets) + 1] = [max(least, len(prompt.echoed) - it) for it in backs]
            return replace(view, echoed=True).completion(prompt.ids_under(healing) + token_ids, scores, offsets)
        return view.completion(token_ids, odds, offsets)


def _characters_back(vocabulary: Vocabulary, opening: Opening) -> list[int]:
    """How far before the prompt's end each token of the stem begins, and then the reply's first."""
    decoder = Decoder()
    added = [decoder.add(raw) for raw in (*map(vocabulary.bytes_of.__getitem__, opening.stem), opening.overlap)]
    length = sum(len(text) for _, text in added) + len(decoder.flush())
    return [length - offset for offset, _ in added]
