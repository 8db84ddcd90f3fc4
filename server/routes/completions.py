"""/v1/completions."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from trueodds.server.generation.choices import Choices
from trueodds.server.generation.params import Ask
from trueodds.server.generation.start import admit, start
from trueodds.server.output.encoding import lazily
from trueodds.server.output.logprobs import LogprobsView
from trueodds.server.output.records import Piece
from trueodds.server.routes.parsing import WireRoute
from trueodds.server.routes.reply import Json, reply
from trueodds.server.service import Service, offload, service_of
from trueodds.server.wire.completions import CompletionRequest
from trueodds.server.wire.replies import CompletionReply, documented

DEFAULT_MAX_TOKENS = 16

router = APIRouter(route_class=WireRoute, tags=["Generation"])


@dataclass(frozen=True)
class _Prompt:
    token_ids: list[int]
    echoed: str  # What the choice's text begins with.
    offsets: list[int]  # Where each token begins in that, if logprobs show the prompt.


@router.post("/v1/completions", summary="Continue, or score, a text", responses=documented(CompletionReply))
async def completions(body: CompletionRequest, request: Request) -> Response:
    admit(request, body, len(body.prompts))
    service = service_of(request)
    prompts = await offload(request, lambda: [_read_prompt(service, body, prompt) for prompt in body.prompts])
    ask = Ask(default_max_tokens=DEFAULT_MAX_TOKENS, echo=body.echo, grammar=await service.planner.answer_grammar(body))
    choices = await start(request, body, [prompt.token_ids for prompt in prompts], ask)
    return await reply(request, body, choices, _CompletionView(body, prompts, choices))


def _read_prompt(service: Service, body: CompletionRequest, prompt: str | list[int]) -> _Prompt:
    if isinstance(prompt, str):
        token_ids = service.prompts.text(prompt, body.add_special_tokens, closed=body.length == 0)
        scored = body.echo and body.alternatives is not None
        return _Prompt(
            token_ids, prompt if body.echo else "", service.prompts.offsets(prompt, token_ids) if scored else []
        )
    service.prompts.fitting(prompt, "prompt")
    if not body.echo:
        return _Prompt(prompt, "", [])
    service.vocabulary.check_ids(prompt, "prompt")
    return _Prompt(prompt, service.vocabulary.decode(prompt), service.vocabulary.offsets(prompt))


class _CompletionView:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, prompts: list[_Prompt], choices: Choices) -> None:
        self._body = body
        self._prompts = prompts
        self._choices = choices

    def whole(self, pieces: list[Piece]) -> Json:
        return {"choices": lazily(pieces, self._choice)}

    def opening(self, piece: Piece) -> list[Json]:
        return []

    def chunk(self, piece: Piece) -> Json:
        return {"choices": [self._choice(piece)]}

    def _choice(self, piece: Piece) -> Json:
        prompt, view = self._prompts[piece.index // self._body.n], self._choices.logprobs
        choice: Json = {
            "index": piece.index,
            "text": prompt.echoed + piece.text if piece.first else piece.text,
            "logprobs": view and self._logprobs(view, prompt, piece),
            "finish_reason": piece.finish_reason,
        }
        if piece.finish_reason is not None:
            choice["stop_reason"] = piece.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = [token.token_id for token in piece.tokens]
            if piece.first:
                choice["prompt_token_ids"] = prompt.token_ids
        if piece.first and (scores := self._choices.prompt_logprobs) is not None:
            choice["prompt_logprobs"] = scores.prompt(piece.prompt_logprobs or ())
        return choice

    def _logprobs(self, view: LogprobsView, prompt: _Prompt, piece: Piece) -> Json:
        token_ids = [token.token_id for token in piece.tokens]
        odds = [token.logprobs for token in piece.tokens]
        offsets = [len(prompt.echoed) + token.offset for token in piece.tokens]
        if piece.first and self._body.echo:
            scores = [None, *(piece.prompt_logprobs or ())]
            return view.completion(prompt.token_ids + token_ids, scores + odds, prompt.offsets + offsets)
        return view.completion(token_ids, odds, offsets)
