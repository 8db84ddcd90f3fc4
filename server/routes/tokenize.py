"""The tokenizer over HTTP, so that a client needs no copy of it."""

from typing import Any

from fastapi import APIRouter, Request, Response

from trueodds.server.output.encoding import sliced
from trueodds.server.output.transport import JsonReply
from trueodds.server.routes.chat import chat_prompt
from trueodds.server.routes.parsing import WireRoute
from trueodds.server.service import Service, offload, service_of
from trueodds.server.wire.scoring import DetokenizeRequest, PromptOrMessages, TokenizeRequest

router = APIRouter(route_class=WireRoute, tags=["Tokenizer"])


@router.post("/tokenize", summary="The token ids of a text or a conversation, of any length")
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    service = service_of(request)
    service.check_model(body.model)
    token_ids = await offload(request, lambda: prompt_ids(service, body, whole_text=True))
    reply = {"tokens": sliced(token_ids, list), "count": len(token_ids), "max_model_len": service.prompts.max_model_len}
    if body.return_token_strs:
        reply["token_strs"] = sliced(token_ids, lambda part: [service.vocabulary.spellings[each] for each in part])
    return JsonReply(reply)


@router.post("/detokenize", summary="The text of token ids, with special tokens spelled")
async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
    service = service_of(request)
    service.check_model(body.model)
    await offload(request, service.vocabulary.check_ids, body.tokens, "tokens")
    return JsonReply({"prompt": await offload(request, service.vocabulary.decode, body.tokens)})


@router.get("/tokenizer_info", summary="The tokenizer's special tokens and chat template")
async def tokenizer_info(request: Request) -> dict[str, Any]:
    prompts = service_of(request).prompts
    named = {name: getattr(prompts.tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return {"tokenizer_class": type(prompts.tokenizer).__name__, **named, "chat_template": prompts.template}


def prompt_ids(service: Service, body: PromptOrMessages, *, whole_text: bool = False) -> list[int]:
    """A context for the model; or a `whole_text`, of any length and with the tokenizer's closing token. It blocks."""
    if body.prompt is None:
        return chat_prompt(service, body, must_fit=not whole_text, closed=whole_text)
    if isinstance(body.prompt, str):
        return service.prompts.text(body.prompt, body.add_special_tokens, must_fit=not whole_text, closed=whole_text)
    service.vocabulary.check_ids(body.prompt, "prompt")
    return body.prompt if whole_text else service.prompts.fitting(body.prompt, "prompt")
