"""The API's routes: a line for each dialect, and the lookups that need no model."""

import time

from fastapi import FastAPI, Request, Response

from trueodds.engine import EngineStopped, InvalidRequest
from trueodds.server.api.chat import chat_completions
from trueodds.server.api.completions import completions
from trueodds.server.api.decisions.dialect import decisions
from trueodds.server.api.logprobs import logprobs
from trueodds.server.api.responses.dialect import create_response
from trueodds.server.api.tokenize import detokenize, tokenize
from trueodds.server.encoding import Json
from trueodds.server.http.dialect_route import Dialect, dialect_route
from trueodds.server.http.guards.keys import tenant_of
from trueodds.server.http.transport import JsonReply
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.replies import ChatReply, CompletionReply, Reply, documented


def add_dialects(app: FastAPI, pipeline: Pipeline) -> None:
    def post(path: str, dialect: Dialect, tag: str, summary: str, reply: type[Reply] | None = None) -> None:
        responses = (documented(reply) if reply else {}) | app.router.responses
        app.router.routes.append(
            dialect_route(path, dialect, pipeline, tags=[tag], summary=summary, responses=responses)
        )

    post("/v1/chat/completions", chat_completions, "Generation", "Reply to a conversation", ChatReply)
    post("/v1/completions", completions, "Generation", "Continue, or score, a text", CompletionReply)
    post("/v1/responses", create_response, "Responses", "Reply to a conversation, as output items")
    post("/v1/logprobs", logprobs, "Scoring", "Score continuations of one context")
    post("/v1/decisions", decisions, "Scoring", "Answer predicate, choice and score questions about an input")
    post("/tokenize", tokenize, "Tokenizer", "The token ids of a text or a conversation, of any length")
    post("/detokenize", detokenize, "Tokenizer", "The text of token ids, with special tokens spelled")


def add_lookups(app: FastAPI, pipeline: Pipeline) -> None:
    card = {"id": pipeline.config.served_model_name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "trueodds", "max_model_len": pipeline.plan.max_model_len}

    @app.get("/v1/responses/{response_id}", tags=["Responses"], summary="Get a stored response")
    async def get_response(response_id: str, request: Request, stream: bool = False) -> Response:
        if stream:
            raise InvalidRequest("A stored response cannot be streamed again.", "stream", "unsupported_parameter")
        stored = pipeline.responses.get(tenant_of(request.scope), response_id)
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}", tags=["Responses"], summary="Delete a stored response")
    async def delete_response(response_id: str, request: Request) -> Response:
        pipeline.responses.delete(tenant_of(request.scope), response_id)
        return JsonReply({"id": response_id, "object": "response", "deleted": True})

    @app.get("/tokenizer_info", tags=["Tokenizer"], summary="The tokenizer's special tokens and chat template")
    async def tokenizer_info() -> Json:
        tokenizer = pipeline.prompts.tokenizer
        named = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        return {"tokenizer_class": type(tokenizer).__name__, **named, "chat_template": pipeline.prompts.template}

    @app.head("/health", include_in_schema=False)
    @app.get("/health", tags=["About"], summary="200 while the engine is alive, however busy it is")
    async def health() -> dict[str, str]:
        if not pipeline.engine.alive:
            raise EngineStopped
        return {"status": "ok"}

    @app.get("/v1/models", tags=["About"], summary="List the served model")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}", tags=["About"], summary="Describe the served model")
    async def retrieve_model(name: str) -> Json:
        pipeline.check_model(name)
        return card

    @app.get("/v1/logits_processors", tags=["About"], summary="List the logits processors that a request may name")
    async def list_logits_processors() -> Json:
        return {"object": "list", "data": pipeline.registry.describe()}
