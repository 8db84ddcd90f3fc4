"""The ASGI application."""

from importlib.metadata import version

from fastapi import FastAPI

from trueodds.server.api.routes import trial_request
from trueodds.server.http.about import add_about
from trueodds.server.http.admin import add_admin
from trueodds.server.http.errors import install_error_handlers
from trueodds.server.http.playground import docs_router
from trueodds.server.http.routes import add_dialects, add_lookups, add_stored_responses
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.replies import ErrorReply


def create_app(pipeline: Pipeline) -> FastAPI:
    """Serve it inside `pipeline.running()`, which its lifespan enters for a server that sends one."""
    app = FastAPI(
        title="trueodds",
        summary="OpenAI's API, with logprobs that are the true odds of each draw.",
        version=version("trueodds"),
        responses={"4XX": {"model": ErrorReply, "description": "A refusal that names its cause."}},
        lifespan=lambda app: pipeline.running(),
        docs_url=None,  # FastAPI's own page needs a CDN.
        redoc_url=None,
    )
    app.state.pipeline, app.state.trial_request = pipeline, trial_request(pipeline)
    install_error_handlers(app)
    add_dialects(app, pipeline)
    add_stored_responses(app, pipeline)
    add_lookups(app, pipeline)
    add_about(app, pipeline)
    add_admin(app, pipeline)
    app.include_router(docs_router)
    return app
