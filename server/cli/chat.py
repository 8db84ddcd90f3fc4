"""`trueodds chat`: a conversation with a running server, each token shaded by its odds."""

import codecs
import io
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

import typer

from trueodds.engine import StartupError
from trueodds.server.cli.remote import Remote, RemoteError
from trueodds.server.encoding import Json
from trueodds.server.flags import ChatFlags

# Below each probability, a background from the terminal's 256 colours.
_SHADES = ((0.05, 202), (0.2, 208), (0.5, 215), (0.9, 223))
_ALTERNATIVES = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COMMANDS = "/odds lists the last reply's tokens, /clear starts anew, Ctrl-C stops a reply and Ctrl-D leaves."


def chat(flags: ChatFlags) -> None:
    """Raises StartupError if the server cannot be used at all, or if a message that was not typed is refused."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        conversation = _Conversation(flags)
        if flags.quick is None and sys.stdin.isatty():
            _talk(conversation)
        elif message := sys.stdin.read().strip() if flags.quick is None else flags.quick:
            conversation.say(message)
        else:
            raise StartupError("The message is empty. Give one with -q, pipe one in, or run this in a terminal.")
    except RemoteError as error:
        raise StartupError(_harmless(str(error))) from None
    except (LookupError, TypeError) as error:
        raise StartupError(f"The server at {flags.url} does not answer as trueodds does.") from error


class _Conversation:
    def __init__(self, flags: ChatFlags) -> None:
        self._remote = Remote(flags.url, next(iter((flags.api_key or "").split()), None))
        self.model: str = flags.model or self._remote.get("/v1/models")["data"][0]["id"]
        asked = {"model": self.model, "stream": True, "logprobs": True, "top_logprobs": _ALTERNATIVES}
        self._fields = asked | {"logprobs_mode": "processed_logprobs"} | flags.sampling_fields()
        self._opening = [{"role": "system", "content": flags.system_prompt}] * bool(flags.system_prompt)
        self.clear()

    def clear(self) -> None:
        self._messages: list[Json] = list(self._opening)
        self.tokens: list[Json] = []  # The last reply's entries in `logprobs`.

    def say(self, text: str) -> None:
        """A turn joins the history with its first token, so one that is stopped stays and one that is refused not."""
        messages, reply = [*self._messages, {"role": "user", "content": text}], {"role": "assistant", "content": ""}
        tokens, painter, reason = list[Json](), _Painter(), None
        try:
            with closing(self._remote.events("/v1/chat/completions", self._fields | {"messages": messages})) as events:
                for event in events:
                    [choice] = event["choices"]
                    for part in {"content", "reasoning_content"} & choice["delta"].keys():
                        reply[part] = reply.get(part, "") + (choice["delta"][part] or "")
                    for entry in (choice["logprobs"] or {}).get("content", ()):
                        tokens.append(entry)
                        painter.add(bytes(entry["bytes"]), math.exp(entry["logprob"]))
                    reason = choice["finish_reason"]
        finally:
            if tokens or reason:
                self._messages, self.tokens = [*messages, reply], tokens
                painter.end()
        if reason == "length":
            _aside("The reply was cut at --max-tokens, or at the end of the context.")


class _Painter:
    """A character that takes several tokens is shaded by the odds of all of them."""

    def __init__(self) -> None:
        self._decoder, self._probability = codecs.getincrementaldecoder("utf-8")("replace"), 1.0

    def add(self, token: bytes, probability: float) -> None:
        self._probability *= probability
        if text := self._decoder.decode(token):
            _show(_shaded(_harmless(text), self._probability))
            self._probability = 1.0

    def end(self) -> None:
        _show(self._decoder.decode(b"", final=True) + "\n")


def _talk(conversation: _Conversation) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (It gives `input` a history, so a refused message is one key away.)
    legend = " ".join(_shaded(f"<{bound:.0%}", bound - 0.01) for bound, _ in reversed(_SHADES))
    _show(f"{_harmless(conversation.model)}. The odds of each token: sure {legend}\n")
    _aside(_COMMANDS)
    for line in _lines():
        try:
            if line == "/odds":
                _list_odds(conversation.tokens)
            elif line == "/clear":
                conversation.clear()
            elif re.fullmatch(r"/[a-z?]+", line):
                _aside(_COMMANDS)
            else:
                conversation.say(line)
        except KeyboardInterrupt:
            _aside("Stopped.")
        except RemoteError as error:
            _aside(f"error: {error}")


def _lines() -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if line := input("> ").strip():
                yield line
    _show("\n")


def _list_odds(tokens: list[Json]) -> None:
    def spelled(entry: Json) -> str:
        probability = math.exp(entry["logprob"])
        return f"{probability:6.1%} {_shaded(repr(entry['token']), probability)}" + " " * (14 - len(entry["token"]))

    for entry in tokens:
        others = [it for it in entry["top_logprobs"] if it["token"] != entry["token"] and math.exp(it["logprob"])]
        _show(" | ".join(map(spelled, [entry, *others[:2]])).rstrip() + "\n")


def _shaded(text: str, probability: float) -> str:
    """Line ends stay bare, or the colour would fill the next line."""
    shade = next((colour for bound, colour in _SHADES if probability < bound), None)
    return text if shade is None else re.sub(".+", lambda line: typer.style(line[0], fg=16, bg=shade), text)


def _harmless(text: str) -> str:
    """A model's text must not drive the terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def _show(text: str, *, err: bool = False) -> None:
    """Colours are left out for a pipe, and under NO_COLOR."""
    typer.echo(text, nl=False, err=err, color=False if os.environ.get("NO_COLOR") else None)


def _aside(text: str) -> None:
    _show(typer.style(_harmless(text), dim=True) + "\n", err=True)
