"""The routes that change what everyone is served. They exist only with --weights-dir."""

from typing import Annotated

from fastapi import FastAPI, Query, Request

from trueodds.engine import InvalidRequest
from trueodds.server.api.admin import load_adapter, replace_adapter, unload_adapter, update_weights
from trueodds.server.api.routes import Route, any_model
from trueodds.server.encoding import Json
from trueodds.server.http.dialect_route import add_dialect
from trueodds.server.http.errors import add_refusal
from trueodds.server.http.guards.keys import ADMIN_PATHS
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.admin import NO_NCCL, PauseQuery

_TAG = "Training"
_ROUTES = (
    Route("/v1/load_lora_adapter", load_adapter, any_model, _TAG, "Serve an adapter under a name"),
    Route("/load_lora_adapter", replace_adapter, any_model, _TAG, "The same, in place of any of that name"),
    Route("/v1/unload_lora_adapter", unload_adapter, any_model, _TAG, "Take an adapter's name away"),
    Route("/update_weights", update_weights, any_model, _TAG, "Serve a folder's weights in place of these"),
)


def add_admin(app: FastAPI, pipeline: Pipeline) -> None:
    for path in ("/get_world_size", "/init_weight_transfer_engine", "/init_broadcaster"):
        add_refusal(app, path, NO_NCCL, 404)
    if pipeline.config.weights_dir is None:
        for path in ADMIN_PATHS:
            add_refusal(app, path, f"{path} exists only on a server that was started with --weights-dir.", 404)
        return
    for route in _ROUTES:
        add_dialect(app, pipeline, route)
    engine = pipeline.engine

    @app.post("/pause", tags=[_TAG], summary="Hold new requests back, and end or freeze the open ones")
    async def pause(query: Annotated[PauseQuery, Query()], request: Request) -> Json:
        if (await request.body()).strip() not in (b"", b"{}"):  # A mode that went unread would abort every request.
            raise InvalidRequest("/pause takes its settings in the query, as in /pause?mode=keep.")
        await engine.pause("wait" if query.wait_for_inflight_requests and query.mode == "abort" else query.mode)
        if query.clear_cache:
            await engine.worker.clear_cache()
        return {"status": "paused" if engine.paused else "resumed"}

    @app.post("/resume", tags=[_TAG], summary="Go on after a pause")
    async def resume() -> Json:
        engine.resume()
        return {"status": "resumed"}

    @app.get("/is_paused", tags=[_TAG], summary="Whether new requests are held back")
    async def is_paused() -> Json:
        return {"is_paused": engine.paused}

    @app.post("/reset_prefix_cache", tags=[_TAG], summary="Empty the prefix cache")
    async def reset_prefix_cache() -> Json:
        await engine.worker.clear_cache()
        return {"success": True}
