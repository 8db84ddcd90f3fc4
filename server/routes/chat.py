"""/v1/chat/completions."""

from fastapi import APIRouter, Request, Response

from trueodds.server.generation.choices import Choices
from trueodds.server.generation.params import Ask
from trueodds.server.generation.start import admit, start
from trueodds.server.output.encoding import lazily
from trueodds.server.output.records import Piece
from trueodds.server.routes.parsing import WireRoute
from trueodds.server.routes.reply import Json, reply
from trueodds.server.service import Service, offload, service_of
from trueodds.server.structured.message import MessageReader
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.wire.chat import ChatRequest
from trueodds.server.wire.replies import ChatReply, documented
from trueodds.server.wire.scoring import PromptOrMessages

router = APIRouter(route_class=WireRoute, tags=["Generation"])


@router.post("/v1/chat/completions", summary="Reply to a conversation", responses=documented(ChatReply))
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    admit(request, body)
    choices, shape = await start_chat(request, body, await offload(request, chat_prompt, service_of(request), body))
    return await reply(request, body, choices, _ChatView(body, choices, shape))


def chat_prompt(
    service: Service, body: ChatRequest | PromptOrMessages, *, must_fit: bool = True, closed: bool = False
) -> list[int]:
    """It blocks."""
    return service.prompts.chat(
        *service.planner.for_template([message.for_template() for message in body.messages], body.tools),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        template_kwargs=body.template_kwargs,
        add_special_tokens=body.add_special_tokens,
        must_fit=must_fit,
        closed=closed,
    )


async def start_chat(request: Request, body: ChatRequest, prompt: list[int]) -> tuple[Choices, ReplyShape]:
    begun = body.messages[-1].content if body.continue_final_message else None
    plan = await service_of(request).planner.plan(body, prompt, begun or "")
    return await start(request, body, [prompt], Ask(grammar=plan.grammar, shown_ids=plan.marker_ids)), plan.shape


class _ChatView:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, choices: Choices, shape: ReplyShape) -> None:
        self._with_ids = body.return_token_ids
        self._choices = choices
        self._readers = [MessageReader(shape) for _ in range(body.n)]
        self._prompt_shown = False

    def whole(self, pieces: list[Piece]) -> Json:
        def choice(piece: Piece) -> Json:
            return self._choice(piece, "message", self._readers[piece.index].message(piece) | {"refusal": None})

        return {"choices": lazily(pieces, choice), **self._about_prompt(pieces[0])}

    def opening(self, piece: Piece) -> list[Json]:
        # The role comes alone: the OpenAI SDK's stream helper would count a first chunk's logprobs twice.
        delta = {"role": "assistant", "content": ""}
        choice = {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return [{"choices": [choice], **self._about_prompt(piece)}]

    def chunk(self, piece: Piece) -> Json:
        return {"choices": [self._choice(piece, "delta", self._readers[piece.index].delta(piece) or {"content": ""})]}

    def _choice(self, piece: Piece, key: str, message: Json) -> Json:
        finish_reason = self._readers[piece.index].finish_reason(piece)
        choice: Json = {"index": piece.index, key: message, "logprobs": None, "finish_reason": finish_reason}
        if (view := self._choices.logprobs) is not None:
            tokens = piece.tokens if self._with_ids else [token for token in piece.tokens if not token.closing]
            choice["logprobs"] = {"content": view.chat(tokens), "refusal": None}
        if piece.finish_reason is not None:
            choice["stop_reason"] = piece.stop_reason
        if self._with_ids:
            choice["token_ids"] = [token.token_id for token in piece.tokens]
        return choice

    def _about_prompt(self, piece: Piece) -> Json:
        """What the reply says of the prompt, once for all its choices."""
        about: Json = {}
        if not self._prompt_shown:
            if self._with_ids:
                about["prompt_token_ids"] = self._choices.prompts[0]
            if (view := self._choices.prompt_logprobs) is not None:
                about["prompt_logprobs"] = view.prompt(piece.prompt_logprobs or ())
        self._prompt_shown = True
        return about
