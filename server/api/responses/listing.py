"""A stored response's input, as a page of items."""

from typing import Literal

from pydantic_core import from_json

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.pipeline.store import Stored


def input_items(stored: Stored, after: str | None, limit: int, order: Literal["asc", "desc"]) -> Json:
    """All that the model read, with the items of earlier responses."""
    items = from_json(stored.items)
    items = items[: len(items) - len(from_json(stored.response)["output"])][:: 1 if order == "asc" else -1]
    if after is not None:
        if not (places := [place for place, item in enumerate(items) if item["id"] == after]):
            raise InvalidRequest(f"after: this response has no input item {after[:100]!r}.", "after")
        items = items[places[-1] + 1 :]
    page = list(map(_listed, items[:limit]))
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": len(items) > limit}


def _listed(stored: Json) -> Json:
    """The store keeps each text whole, where the wire has lists of parts."""
    item = {name: value for name, value in stored.items() if value is not None} | {"status": "completed"}

    def parts(field: str, kind: str) -> Json:
        return {field: [{"type": kind, "text": item[field]}] if item[field] else []}

    match item:
        case {"type": "reasoning"}:
            return item | parts("content", "reasoning_text") | parts("summary", "summary_text")
        case {"role": "assistant"}:
            return item | {"content": [{"type": "output_text", "text": item["content"], "annotations": []}]}
        case {"type": "message"}:
            return item | {"content": [{"type": "input_text", "text": item["content"]}]}
    return item
