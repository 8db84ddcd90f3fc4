"""Every failure, in OpenAI's error shape or in Anthropic's."""

import difflib
import logging
from collections.abc import Callable, Iterable, Mapping

from trueodds.engine import EngineStopped, InvalidRequest, Overloaded
from trueodds.server.encoding import Json

logger = logging.getLogger(__name__)

# Messages quote the request, which may be megabytes long.
MAX_MESSAGE_LENGTH = 2000
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ApiError(Exception):
    """A failure with any status. For a plain 400, raise `InvalidRequest`."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        param = self.param and _printable(self.param)
        return {"error": {"message": _printable(str(self)), "type": kind, "param": param, "code": self.code}}

    def anthropic_body(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": _printable(str(self))}}

    def body_at(self, path: str, request_id: str | None) -> Json:
        """In the shape that the route's clients read."""
        if is_anthropic_route(path):
            return self.anthropic_body() | {"request_id": request_id}
        return self.body()


def is_anthropic_route(path: str) -> bool:
    return f"{path}/".startswith("/v1/messages/")


# What `as_api_error` has an answer for. Anything else is a 500.
REFUSALS = (ApiError, InvalidRequest, Overloaded, EngineStopped)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidRequest():
            return ApiError(400, str(error), error.param, error.code)
        case Overloaded():
            message = f"{str(error).rstrip('.')} (--max-waiting-sequences)."
            return ApiError(429, message, code="overloaded", headers={"Retry-After": "1"})
        case EngineStopped():
            return ApiError(503, "The engine has stopped.", code="engine_stopped")
    return ApiError(500, "The server failed; its log has the cause.")


def stream_error(error: Exception) -> ApiError:
    """For a failure that comes after a stream's status has been sent."""
    if not isinstance(error, REFUSALS):
        logger.error("A stream failed.", exc_info=error)
    return as_api_error(error)


def did_you_mean(name: str, known: Iterable[str], key: Callable[[str], str] = str) -> str:
    """`key` gives the part of a name that is compared. Of equals, the first is offered."""
    by_key = {key(each): each for each in reversed(list(known))}
    return "".join(f" Did you mean {by_key[it]}?" for it in difflib.get_close_matches(key(name), by_key, 1, 0.78))


def _printable(text: str) -> str:
    shortened = text if len(text) <= MAX_MESSAGE_LENGTH else text[:MAX_MESSAGE_LENGTH] + "…"
    return shortened.encode(errors="backslashreplace").decode()
