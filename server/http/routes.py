"""The API's routes: the dialects, and the lookups that need no model."""

from functools import partial
from typing import Annotated, Literal

from fastapi import FastAPI, Query, Request, Response

from trueodds.engine import EngineStopped, InvalidRequest
from trueodds.engine.offload import offload
from trueodds.server.api.responses.listing import input_items
from trueodds.server.api.routes import ROUTES
from trueodds.server.encoding import Json
from trueodds.server.http.dialect_route import add_dialect
from trueodds.server.http.errors import add_refusal
from trueodds.server.http.guards.body import hold_of
from trueodds.server.http.guards.keys import tenant_of
from trueodds.server.http.transport import JsonReply
from trueodds.server.pipeline.budget import BYTES_PER_BODY_BYTE
from trueodds.server.pipeline.catalog import Entry
from trueodds.server.pipeline.pipeline import Pipeline


def add_dialects(app: FastAPI, pipeline: Pipeline) -> None:
    for route in ROUTES:
        add_dialect(app, pipeline, route)


def add_stored_responses(app: FastAPI, pipeline: Pipeline) -> None:
    @app.get("/v1/responses/{response_id}", tags=["Responses"], summary="Get a stored response")
    async def get_response(
        response_id: str, request: Request, stream: bool = False, starting_after: int | None = None
    ) -> Response:
        if stream or starting_after is not None:
            param = "stream" if stream else "starting_after"
            raise InvalidRequest(
                f"{param}: a stored response cannot be streamed again.", param, "unsupported_parameter"
            )
        stored = pipeline.responses.get(tenant_of(request.scope), response_id)
        hold_of(request.scope).take(len(stored.response))
        return Response(stored.response, media_type="application/json")

    @app.get("/v1/responses/{response_id}/input_items", tags=["Responses"], summary="List a stored response's input")
    async def list_input_items(
        response_id: str,
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        stored = pipeline.responses.get(tenant_of(request.scope), response_id)
        hold_of(request.scope).take(stored.size * BYTES_PER_BODY_BYTE)
        return JsonReply(await offload(stored.size, input_items, stored, after, limit, order))

    @app.delete("/v1/responses/{response_id}", tags=["Responses"], summary="Delete a stored response")
    async def delete_response(response_id: str, request: Request) -> Response:
        pipeline.responses.delete(tenant_of(request.scope), response_id)
        return JsonReply({"id": response_id, "object": "response", "deleted": True})

    refuse = partial(add_refusal, app)
    refuse("/v1/responses/compact", "compact is not supported: ask the model for a summary, and send that as input.")
    refuse("/v1/responses/{response_id}/cancel", "cancel is for background responses; close the connection instead.")
    for path in ("/v1/conversations", "/v1/conversations/{rest:path}"):
        refuse(path, "conversations are not supported: use previous_response_id.")


def add_lookups(app: FastAPI, pipeline: Pipeline) -> None:
    catalog = pipeline.catalog

    def card(entry: Entry) -> Json:
        about = {"id": entry.name, "object": "model", "created": entry.created, "owned_by": "trueodds"}
        parent = {"parent": catalog.base.name} if entry.adapter else {}
        return about | parent | {"max_model_len": pipeline.plan.max_model_len, "task": pipeline.task}

    @app.get("/tokenizer_info", tags=["Tokenizer"], summary="The tokenizer's special tokens and chat template")
    async def tokenizer_info() -> Json:
        tokenizer = pipeline.prompts.tokenizer
        named = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
        named["eos_token_ids"] = sorted(pipeline.engine.engine.checkpoint.eos_token_ids)
        return {"tokenizer_class": type(tokenizer).__name__, **named, "chat_template": pipeline.prompts.template}

    @app.head("/health", include_in_schema=False)
    @app.get("/health", tags=["About"], summary="200 while the engine takes steps, however busy it is")
    async def health() -> dict[str, str]:
        if not pipeline.engine.alive:
            raise EngineStopped
        return {"status": "ok"}

    @app.get("/v1/models", tags=["About"], summary="List the served model, then its adapters")
    async def list_models() -> Json:
        return {"object": "list", "data": [card(entry) for entry in catalog.entries()]}

    @app.get("/v1/models/{name:path}", tags=["About"], summary="Describe the served model, or an adapter")
    async def retrieve_model(name: str) -> Json:
        return card(next((entry for entry in catalog.entries() if entry.name == name), None) or catalog.find(name))

    @app.get("/v1/logits_processors", tags=["About"], summary="List the logits processors that a request may name")
    async def list_logits_processors() -> Json:
        return {"object": "list", "data": pipeline.registry.describe()}
