"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from importlib.metadata import version

from fastapi import APIRouter, FastAPI

from trueodds.engine import AsyncEngine, Engine
from trueodds.engine.generation import Observer
from trueodds.sampling.processors.registry import ProcessorRegistry
from trueodds.server.config import ServerConfig
from trueodds.server.errors import install_error_handlers
from trueodds.server.generation.defaults import model_defaults
from trueodds.server.responses import routes as responses
from trueodds.server.responses.store import ResponseStore
from trueodds.server.routes import about, chat, completions, decisions, logprobs, tokenize
from trueodds.server.service import Service
from trueodds.server.structured.planner import Planner
from trueodds.server.text.prompts import Prompts
from trueodds.server.text.vocabulary import Vocabulary
from trueodds.server.wire.replies import ErrorReply

ROUTERS: tuple[APIRouter, ...] = (
    chat.router,
    completions.router,
    responses.router,
    logprobs.router,
    decisions.router,
    tokenize.router,
    about.router,
)


def create_app(
    engine: Engine, config: ServerConfig, registry: ProcessorRegistry, observer: Observer | None = None
) -> FastAPI:
    """The application's lifespan runs the engine's thread."""
    limits = config.limits
    front = AsyncEngine(
        engine, max_waiting=limits.max_waiting_sequences, max_unread_tokens=limits.max_unread_tokens, observer=observer
    )
    checkpoint = engine.checkpoint
    prompts = Prompts(
        checkpoint.tokenizer,
        engine.plan.max_model_len,
        config.chat_template,
        config.trust_special_tokens,
        config.template_date,
    )
    vocabulary = Vocabulary(prompts.backend, engine.vocab_size)
    defaults = model_defaults(checkpoint.generation_config) if config.generation_config == "auto" else {}
    planner = Planner(prompts, vocabulary, checkpoint.eos_token_ids, limits)
    store = ResponseStore(limits.max_stored_response_bytes)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(planner):
            async with front:
                yield

    app = FastAPI(
        title="trueodds",
        summary="OpenAI's API, with logprobs that are the true odds of each draw.",
        version=version("trueodds"),
        responses={"4XX": {"model": ErrorReply, "description": "A refusal that names its cause."}},
        lifespan=lifespan,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
    )
    app.state.service = Service(front, config, registry, prompts, vocabulary, defaults, planner, store)
    install_error_handlers(app)
    for router in ROUTERS:
        app.include_router(router)
    return app
