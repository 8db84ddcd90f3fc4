"""Decides what becomes of each field of a body: it is honoured, refused, or ignored and named."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

from trueodds.engine import InvalidRequest
from trueodds.server.encoding import Json
from trueodds.server.errors import did_you_mean
from trueodds.server.wire.foreign import Default, Translation, Unhonoured

logger = logging.getLogger(__name__)

IGNORED_HEADER = "x-trueodds-ignored-fields"
RELAXED_HEADER = "x-trueodds-relaxed-keywords"
WARNING_HEADER = "x-trueodds-warning"
_MAX_NAMED, _MAX_NAME_LENGTH = 16, 64
_MAX_LOGGED_FIELDS = 256
_FIELD_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_logged_fields: set[str] = set()


class Names:
    """What one kind of object in a body may hold."""

    own: ClassVar[frozenset[str]] = frozenset()
    # Known fields that would change the output and are not honoured, each with the values that change nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}
    ignored: ClassVar[frozenset[str]] = frozenset()  # Known fields that have no bearing on the output.
    foreign: ClassVar[Mapping[str, Translation]] = {}  # Other servers' fields.
    wrappers: ClassVar[tuple[str, ...]] = ()  # The objects in which those servers send more fields.
    renamed: ClassVar[Mapping[str, str]] = {}  # From chat's field names, which translations use, to this body's.


@dataclass
class Reading:
    """What was ignored or translated in one request. It is pydantic's validation context."""

    ignore_foreign: bool = False
    ignored: dict[str, Collection[str]] = field(default_factory=dict)  # Each with the fields that it could have meant.
    spellings: dict[str, str] = field(default_factory=dict)  # By our name, the foreign one that the client used.

    def sift(self, given: Mapping[str, Any], names: type[Names]) -> Json:
        """The fields that are ours, under our names. Raises InvalidRequest."""
        body = {name: value for name, value in given.items() if value is not None}
        if names.foreign:
            self._unwrap(body, names)
            self._translate(body, names)
        for name in [name for name in body if name not in names.own]:
            value = body.pop(name)
            if name in names.unsupported:
                if value not in names.unsupported[name]:
                    raise InvalidRequest(f"{name} is not supported.", name, "unsupported_parameter")
            elif name not in names.ignored:
                self._ignore(name, names.own)
        return body

    def headers(self) -> dict[str, str]:
        return naming_header(IGNORED_HEADER, self.ignored, _MAX_NAME_LENGTH)

    def log(self) -> None:
        """Each name once in the server's life. What does not look like a field's name stays out of the log."""
        for name, known in self.ignored.items():
            if name not in _logged_fields and len(_logged_fields) < _MAX_LOGGED_FIELDS and _FIELD_NAME.fullmatch(name):
                _logged_fields.add(name)
                logger.warning("Ignoring the unknown request field %r.%s", name, did_you_mean(name, known))

    def _unwrap(self, body: Json, names: type[Names]) -> None:
        while wrapper := next((name for name in names.wrappers if name in body), None):
            members = body.pop(wrapper)
            with self._refusing(wrapper):
                if not isinstance(members, dict):
                    raise Unhonoured("put its fields in the body itself")
                for name, value in members.items():
                    with self._refusing(name):
                        body |= _joined(body, {} if value is None else {name: value})

    def _translate(self, body: Json, names: type[Names]) -> None:
        # Sorted, so that the order of a body's keys does not decide that of its processors.
        foreign = sorted(name for name in body.keys() & names.foreign.keys() if name not in names.own)
        sent = dict(body)
        defaults: Json = {}
        for name in foreign:
            with self._refusing(name):
                ours = {
                    names.renamed.get(key, key): it for key, it in names.foreign[name](body.pop(name), sent).items()
                }
                defaults |= {key: it.value for key, it in ours.items() if isinstance(it, Default) and key in names.own}
                wanted = {key: it for key, it in ours.items() if not isinstance(it, Default)}
                for key in [key for key in wanted if key not in names.own]:
                    if key not in names.unsupported:
                        self._ignore(name, ())
                    elif wanted[key] not in names.unsupported[key]:
                        raise Unhonoured(f"it stands for {key}, which this route does not take")
                    del wanted[key]
                body |= _joined(body, wanted)
                self.spellings |= {key: name for key in wanted if key not in sent}
        body |= defaults | body

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Unhonoured as advice:
            if not self.ignore_foreign:
                raise InvalidRequest(f"{name} cannot be honoured: {advice}.", name, "unsupported_parameter") from None
            self._ignore(name, ())

    def _ignore(self, name: str, known: Collection[str]) -> None:
        if len(self.ignored) <= _MAX_NAMED:
            self.ignored.setdefault(name, known)


def naming_header(header: str, names: Collection[str], length: int, also_plain: str = "") -> dict[str, str]:
    """A name is a user's text, so it is cut to `length` and all but plain characters are replaced."""
    safe = [re.sub(f"[^{also_plain}A-Za-z0-9_.-]", "?", name[:length]) or "?" for name in islice(names, _MAX_NAMED)]
    return {header: ", ".join(safe + ["..."] * (len(names) > _MAX_NAMED))} if safe else {}


def _joined(body: Mapping[str, Any], fields: Mapping[str, Any]) -> Json:
    """`fields`, each together with what `body` has under its name. Raises Unhonoured if the two disagree."""
    joined = {}
    for name, value in fields.items():
        match body.get(name, value), value:
            case old, new if old == new:
                joined[name] = old
            case list(old), list(new) if name == "logits_processors":
                joined[name] = old + new
            case dict(old), dict(new) if name == "chat_template_kwargs" and old | new == new | old:
                joined[name] = old | new
            case _:
                raise Unhonoured(f"the request gives {name} another value too; send one of the two")
    return joined
