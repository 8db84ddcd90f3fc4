"""The application in this process, on a tiny random model. `says` scripts its reply."""

from contextlib import contextmanager

from starlette.testclient import TestClient

from tests.server.structured.vocabulary import ENDINGS, small_tokenizer
from tests.tiny import write_checkpoint
from trueodds.engine import Engine, EngineConfig
from trueodds.server.config import Limits, ServerConfig
from trueodds.server.http.app import create_app
from trueodds.server.http.guards.keys import KeyGuard
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.processors import ProcessorRegistry


def write_marker_model(folder):
    """Its tokenizer holds every family's markers as tokens."""
    write_checkpoint(folder, eos_token_id=ENDINGS, max_position_embeddings=2048)
    small_tokenizer(marker_tokens=True).save_pretrained(folder)
    return folder


@contextmanager
def serving(folder, template=None, keys=(), speculation=True, **limits):
    """Yields an HTTP client. Its `engine` is the server's."""
    engine = Engine(EngineConfig(str(folder), device="cpu", threads=1, kv_cache_memory=2**24, speculation=speculation))
    config = ServerConfig(served_model_name="tiny", chat_template=template, limits=Limits(**limits))
    app = create_app(Pipeline(engine, config, ProcessorRegistry()))
    guard = KeyGuard(app, keys, ())

    async def guarded(scope, receive, send):
        await (guard if scope["type"] == "http" else app)(scope, receive, send)

    with TestClient(guarded, base_url="http://127.0.0.1") as client:
        client.engine = engine
        yield client


def says(text, end=True):
    """Fields that force `text`, as far as the masks allow it."""
    return {"logits_processors": [{"name": "force_text", "args": {"text": text, "end": end}}]}
