"""A request's whole conversation: what it sends, and what it names in the store."""

from typing import Annotated

from pydantic import Field, TypeAdapter

from trueodds.engine import InvalidRequest
from trueodds.server.api.responses.output import response_id_of
from trueodds.server.encoding import Json, encode_json
from trueodds.server.errors import ApiError
from trueodds.server.pipeline.store import ResponseStore, Stored
from trueodds.server.wire.items import Item, ItemReference
from trueodds.server.wire.responses import ResponsesRequest

_ITEMS = TypeAdapter(list[Annotated[Item, Field(discriminator="type")]])


def named_responses(store: ResponseStore, tenant: str, body: ResponsesRequest) -> dict[str, Stored]:
    """By id, the stored responses that `body` refers to."""
    named = {response_id_of(item.id): "input" for item in body.input if isinstance(item, ItemReference)}
    if body.previous_response_id is not None:
        named[body.previous_response_id] = "previous_response_id"
    return {response_id: store.get(tenant, response_id, param) for response_id, param in named.items()}


def conversation(body: ResponsesRequest, named: dict[str, Stored]) -> list[Item]:
    """The items of the previous response, then those of `body`, with its references resolved."""
    earlier = {response_id: _ITEMS.validate_json(stored.items) for response_id, stored in named.items()}
    by_id = {item.id: item for items in earlier.values() for item in items}
    items = list(earlier[body.previous_response_id]) if body.previous_response_id is not None else []
    referred: set[str] = set()
    for item in body.input:
        if not isinstance(item, ItemReference):
            items.append(item)
            continue
        if item.id not in by_id:
            raise ApiError(404, f"No item with the id {item.id[:100]!r} is stored.", "input", "item_not_found")
        if item.id in referred:  # A small body could otherwise stand for a huge conversation.
            raise InvalidRequest(f"input refers to the item {item.id} twice.", "input")
        referred.add(item.id)
        items.append(by_id[item.id])
    return items


def record(response: Json, items: list[Item], limit: int) -> Stored | None:
    """What the store keeps of `response`, which answered `items`; None if that passes `limit` bytes."""
    encoded = bytearray()
    for part in encode_json(response):
        encoded += part
        if len(encoded) > limit:
            return None
    key = response["id"].removeprefix("resp_")
    items = [item if item.id else item.model_copy(update={"id": f"in_{key}_{at}"}) for at, item in enumerate(items)]
    return Stored(bytes(encoded), _ITEMS.dump_json(items + _ITEMS.validate_python(response["output"])))
