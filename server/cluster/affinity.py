"""What ties a request to a replica: a long prefix in its cache, or a response in its store."""

import hashlib
import json
import re
from typing import Any

# Requests with a common prefix this long share a replica. A shorter prefix is cheap to compute on every replica.
PREFIX_IDS = 256
PREFIX_CHARACTERS = 1024
# Parsing a larger body would stall every stream that passes the ingress.
_MAX_PARSED_BYTES = 4 * 2**20
# The ids of a response and of its items share this part.
_RESPONSE_KEY = re.compile(rb"_([0-9a-f]{32})")


def response_ids_in(text: bytes) -> set[str]:
    """Whatever looks like a response's id. A false match costs only a lookup."""
    return {f"resp_{key.decode()}" for key in _RESPONSE_KEY.findall(text)}


def affinity_key(body: bytes, tenant: str) -> str | None:
    """None if the body has no prompt. It has not been validated yet, so it may hold anything."""
    try:
        # Decoded here, since json would guess the encoding anew and could read a text that no guard has checked.
        request = json.loads(body.decode()) if len(body) <= _MAX_PARSED_BYTES else None
    except ValueError:
        return None
    if not isinstance(request, dict):
        return None
    source = request.get("messages") or request.get("prompt") or request.get("input") or request.get("token_ids")
    if not source:
        return None
    named = json.dumps([tenant, request.get("cache_salt"), _opening(source)])
    return hashlib.sha256(named.encode()).hexdigest()


def _opening(source: Any) -> Any:
    match source:
        case str():
            return source[:PREFIX_CHARACTERS]
        case [int(), *_]:
            return source[:PREFIX_IDS]
        case [dict(), *_]:
            # A conversation keeps its first user message, and differs in it from others with its system prompt.
            users = (message for message in source if isinstance(message, dict) and message.get("role") == "user")
            return _opening(json.dumps(next(users, source[0]).get("content")))
        case [first, *_]:
            return _opening(first)
    return None
