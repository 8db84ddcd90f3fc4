"""The routes that take a body and change nothing: a line for each dialect. HTTP and `run-batch` both read this."""

from collections.abc import Callable
from typing import NamedTuple

from trueodds.server.api.chat import chat_completions
from trueodds.server.api.completions import completions
from trueodds.server.api.decisions.dialect import decisions
from trueodds.server.api.generate import generate
from trueodds.server.api.logprobs import logprobs
from trueodds.server.api.messages import count_message_tokens, create_message
from trueodds.server.api.pooling.classify import classify
from trueodds.server.api.pooling.embeddings import embeddings
from trueodds.server.api.pooling.pairs import rerank, score
from trueodds.server.api.responses.dialect import count_input_tokens, create_response
from trueodds.server.api.shared.exchange import Dialect
from trueodds.server.api.tokenize import detokenize, tokenize
from trueodds.server.encoding import Json
from trueodds.server.errors import ApiError
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.wire.replies import ChatReply, CompletionReply, Reply


def _generates(pipeline: Pipeline) -> bool:
    return pipeline.task == "generate"


def _embeds(pipeline: Pipeline) -> bool:
    return pipeline.task == "embed"


def _classifies(pipeline: Pipeline) -> bool:
    return pipeline.task == "classify"


def _ranks(pipeline: Pipeline) -> bool:
    return _embeds(pipeline) or pipeline.engine.engine.vector_size == 1


def any_model(pipeline: Pipeline) -> bool:
    return True


class Route(NamedTuple):
    path: str
    dialect: Dialect
    served_by: Callable[[Pipeline], bool]
    tag: str  # For /docs, as are the next two.
    summary: str
    shape: type[Reply] | None = None

    def check(self, pipeline: Pipeline) -> None:
        """Raises ApiError unless the model can serve it."""
        if not self.served_by(pipeline):
            count = pipeline.engine.engine.vector_size
            labels = f", with {count} labels" if _classifies(pipeline) and count > 1 else ""
            served = ", ".join(route.path for route in ROUTES if route.served_by(pipeline))
            message = f"This model cannot serve {self.path}: its task is {pipeline.task} (--task){labels}."
            hint = " An embedding model needs --task embed, and a reranker --task classify." * _generates(pipeline)
            raise ApiError(400, f"{message}{hint} It serves {served}.", code="unsupported_route")


_RERANK_PATHS = "/v1/rerank", "/v2/rerank", "/rerank"
ROUTES = (
    Route("/v1/chat/completions", chat_completions, _generates, "Generation", "Reply to a conversation", ChatReply),
    Route("/v1/completions", completions, _generates, "Generation", "Continue, or score, a text", CompletionReply),
    Route("/inference/v1/generate", generate, _generates, "Training", "Continue token ids, with sampling masks"),
    Route("/v1/responses", create_response, _generates, "Responses", "Reply to a conversation, as output items"),
    Route("/v1/responses/input_tokens", count_input_tokens, _generates, "Responses", "Count a prompt's tokens"),
    Route("/v1/messages", create_message, _generates, "Anthropic", "Reply to a conversation, as content blocks"),
    Route("/v1/messages/count_tokens", count_message_tokens, _generates, "Anthropic", "Count a prompt's tokens"),
    Route("/v1/logprobs", logprobs, _generates, "Scoring", "Score continuations of one context, or of many"),
    Route(
        "/v1/decisions", decisions, _generates, "Scoring", "Answer predicate, choice and score questions about an input"
    ),
    Route("/v1/embeddings", embeddings, _embeds, "Pooling", "Embed texts, or a conversation"),
    *(Route(path, rerank, _ranks, "Pooling", "Order documents by a query") for path in _RERANK_PATHS),
    *(Route(path, score, _ranks, "Pooling", "Score pairs of texts") for path in ("/score", "/v1/score")),
    Route("/classify", classify, _classifies, "Pooling", "Classify texts, or give a conversation its reward"),
    Route("/tokenize", tokenize, any_model, "Tokenizer", "The token ids of a text or a conversation, of any length"),
    Route("/detokenize", detokenize, any_model, "Tokenizer", "The text of token ids, with special tokens spelled"),
)


def trial_request(pipeline: Pipeline) -> tuple[str, Json]:
    """A path and a body that the model can serve, for a newcomer to try."""
    if pipeline.framing and pipeline.engine.engine.vector_size == 1 and pipeline.framing.is_for_pairs:
        return "/v1/rerank", {"query": "What colour is the sky?", "documents": ["It is blue.", "It is far."]}
    if not _generates(pipeline):
        return "/v1/embeddings" if _embeds(pipeline) else "/classify", {"input": "The sky is blue."}
    short = {"max_tokens": 16, "logprobs": True}
    if pipeline.prompts.template is None:
        return "/v1/completions", {"prompt": "The sky is"} | short
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Name a colour."}]} | short
