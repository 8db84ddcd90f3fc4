"""/v1/chat/completions."""

from trueodds.engine.offload import offload
from trueodds.server.api.shared.envelope import Envelope
from trueodds.server.api.shared.jobs import chat_job
from trueodds.server.api.shared.message import MessageReader
from trueodds.server.api.shared.reply import Reply
from trueodds.server.encoding import Json, lazily
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.pipeline import Pipeline, Run
from trueodds.server.pipeline.records import Piece
from trueodds.server.wire.chat import ChatRequest


async def chat_completions(body: ChatRequest, caller: Caller, pipeline: Pipeline) -> Reply:
    job = await offload(caller.size, chat_job, body, pipeline)
    return await _ChatView(body, await pipeline.start(job, caller), pipeline).reply()


class _ChatView(Envelope):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    usage_words = "chat"

    def __init__(self, body: ChatRequest, run: Run, pipeline: Pipeline) -> None:
        super().__init__(body, run, pipeline)
        self._with_ids = body.return_token_ids
        self._readers = [MessageReader(run.shape) for _ in range(body.n)]
        self._prompt_shown = False

    def whole(self, pieces: list[Piece]) -> Json:
        def choice(piece: Piece) -> Json:
            return self._choice(piece, "message", self._readers[piece.index].message(piece) | {"refusal": None})

        return {"choices": lazily(pieces, choice), **self._about_prompt(pieces[0])}

    def opening(self, piece: Piece) -> Json:
        # The role comes alone: the OpenAI SDK's stream helper would count a first chunk's logprobs twice.
        delta = {"role": "assistant", "content": ""}
        choice = {"index": piece.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return {"choices": [choice], **self._about_prompt(piece)}

    def chunk(self, piece: Piece) -> Json:
        return {"choices": [self._choice(piece, "delta", self._readers[piece.index].delta(piece) or {"content": ""})]}

    def _choice(self, piece: Piece, key: str, message: Json) -> Json:
        choice: Json = {"index": piece.index, key: message, "logprobs": None, **self.about_choice(piece)}
        choice["finish_reason"] = self._readers[piece.index].finish_reason(piece)
        if (view := self.logprobs) is not None:
            tokens = piece.tokens if self._with_ids else [token for token in piece.tokens if not token.closing]
            choice["logprobs"] = {"content": view.chat(tokens), "refusal": None}
        if self._with_ids:
            choice["token_ids"] = [token.token_id for token in piece.tokens]
        elif piece.first:
            choice["token_ids"] = None  # vLLM's clients read it, even if they did not ask.
        return choice

    def _about_prompt(self, piece: Piece) -> Json:
        """What the reply says of the prompt, once for all its choices."""
        if self._prompt_shown:
            return {}
        self._prompt_shown = True
        return {
            "prompt_token_ids": self.run.prompts[0].ids_under(piece.healing) if self._with_ids else None,
            "prompt_logprobs": self.prompt_logprobs and self.prompt_logprobs.prompt(piece.prompt_logprobs or ()),
        }
