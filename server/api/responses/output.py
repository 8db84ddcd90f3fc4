"""A choice's pieces as a response's output items, and as the events that build them."""

from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trueodds.server.api.responses.free_text import FreeText
from trueodds.server.api.shared.message import MessageReader, new_call_id
from trueodds.server.api.shared.odds import LogprobsView
from trueodds.server.encoding import Json
from trueodds.server.pipeline.records import Piece, TokenRecord
from trueodds.server.structured.parser import Part, PartKind
from trueodds.server.structured.shape import ReplyShape
from trueodds.server.wire.response_tools import CustomTool, Offer

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


def response_id_of(item_id: str) -> str:
    """An item's id holds its response's, so a reference needs no index of its own."""
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"


@dataclass
class _Draft:
    """The item that is being written."""

    kind: PartKind
    id: str
    call: Json  # A call's `call_id`, `name` and any `namespace`.
    free_text: FreeText | None = None  # For a call of a custom tool.
    texts: list[str] = field(default_factory=list)
    tokens: list[TokenRecord] = field(default_factory=list)

    @property
    def stream(self) -> str:
        return "custom_tool_call_input" if self.free_text else _STREAMS[self.kind]


class Output:
    def __init__(
        self, response_id: str, shape: ReplyShape, logprobs: LogprobsView | None, offers: Sequence[Offer]
    ) -> None:
        self.items: list[Json] = []  # Those that are done.
        self._reader = MessageReader(shape)
        # Without a grammar, a model may leave the namespace out.
        owners = Counter(offer.tool.name for offer in offers)
        self._offers = {it.tool.name: it for it in offers if owners[it.tool.name] == 1} | {it.name: it for it in offers}
        self._key = response_id.removeprefix("resp_")
        self._view = logprobs
        self._draft: _Draft | None = None
        self._unplaced: deque[TokenRecord] = deque()
        self._length = 0

    def add(self, piece: Piece) -> Iterator[Json]:
        """The events of `piece`, without their sequence numbers."""
        self._length += len(piece.text)
        self._unplaced += [token for token in piece.tokens if not token.closing]
        for part in self._reader.parts(piece):
            draft = self._draft
            if draft is None or part.kind == "call" or part.kind not in (draft.kind, "arguments"):
                yield from self._close("completed")
                draft = yield from self._open(part)
            if part.kind != "call" and (text := draft.free_text.add(part.text) if draft.free_text else part.text):
                yield self._delta(draft, text, self._tokens_in(part) if part.kind == "content" else [])
        if piece.finish_reason is not None:
            yield from self._finish(piece)

    def _finish(self, piece: Piece) -> Iterator[Json]:
        draft = self._draft or (yield from self._open(Part("content", "", 0)))
        # These added no text, but chat reports them: a skipped special token, or those of a stop string.
        silent = [token for token in self._unplaced if token.offset >= self._length]
        if draft.kind == "content" and silent and self._view is not None:
            yield self._delta(draft, "", silent)
        whole = "tool_calls" if draft.kind == "call" else "stop"
        ended = self._reader.finish_reason(piece) in (whole, "tool_calls")
        yield from self._close("completed" if ended else "incomplete")

    def _tokens_in(self, part: Part) -> list[TokenRecord]:
        """The tokens that wrote `part`, except any that an earlier part has reported."""
        tokens: list[TokenRecord] = []
        while self._unplaced and self._unplaced[0].offset < part.start + len(part.text):
            token = self._unplaced.popleft()
            if tokens and tokens[-1].offset < token.offset <= part.start:  # Those before it wrote markup alone.
                tokens.clear()
            tokens.append(token)
        return tokens

    def _open(self, part: Part) -> Generator[Json, None, _Draft]:
        call = {"call_id": new_call_id(), "name": part.text} if part.kind == "call" else {}
        offer, prefix, free_text = self._offers.get(call.get("name", "")), _ID_PREFIXES[part.kind], None
        if offer and offer.namespace:
            call |= {"name": offer.tool.name, "namespace": offer.namespace}
        if offer and isinstance(offer.tool, CustomTool):
            prefix, free_text = "ctc", FreeText()
        draft = self._draft = _Draft(part.kind, f"{prefix}_{self._key}_{len(self.items)}", call, free_text)
        item = _item(draft, "in_progress", "", [])
        yield {"type": "response.output_item.added", "output_index": len(self.items), "item": item}
        if draft.kind != "call":
            yield self._event(draft, "content_part.added", part=self._content(draft))
        return draft

    def _delta(self, draft: _Draft, text: str, tokens: list[TokenRecord]) -> Json:
        draft.texts.append(text)
        draft.tokens += tokens
        odds = {"logprobs": self._logprobs(tokens)} if draft.kind == "content" else {}
        return self._event(draft, f"{draft.stream}.delta", delta=text, **odds)

    def _close(self, status: str) -> Iterator[Json]:
        if (draft := self._draft) is None:
            return
        done = f"{draft.stream}.done"
        if draft.kind == "call":
            item = _item(draft, status, "".join(draft.texts), [])
            said = ("input",) if draft.free_text else ("name", "arguments")
            yield self._event(draft, done, **{key: item[key] for key in said})
        else:
            content = self._content(draft)
            item = _item(draft, status, "", [content])
            yield self._event(draft, done, **{key: content[key] for key in ("text", "logprobs") if key in content})
            yield self._event(draft, "content_part.done", part=content)
        yield {"type": "response.output_item.done", "output_index": len(self.items), "item": item}
        self.items.append(item)
        self._draft = None

    def _content(self, draft: _Draft) -> Json:
        content = {"type": _STREAMS[draft.kind], "text": "".join(draft.texts)}
        if draft.kind == "reasoning":
            return content
        return content | {"annotations": [], "logprobs": self._logprobs(draft.tokens)}

    def _logprobs(self, tokens: list[TokenRecord]) -> Any:
        return [] if self._view is None else self._view.chat(tuple(tokens))

    def _event(self, draft: _Draft, name: str, /, **fields: Any) -> Json:
        place = {"item_id": draft.id, "output_index": len(self.items)}
        return {"type": f"response.{name}", **place, **({} if draft.kind == "call" else {"content_index": 0}), **fields}


def _item(draft: _Draft, status: str, arguments: str, content: list[Json]) -> Json:
    item = {"id": draft.id, "status": status}
    if draft.free_text:
        return item | {"type": "custom_tool_call", **draft.call, "input": arguments}
    if draft.kind == "call":
        return item | {"type": "function_call", **draft.call, "arguments": arguments}
    if draft.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": content}
    return item | {"type": "message", "role": "assistant", "content": content}
