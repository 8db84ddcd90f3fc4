"""A custom tool's input, read out of its function's arguments while they arrive."""

import json
import re

from trueodds.server.structured.demand import INPUT_KEY

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class FreeText:
    """The grammar has held the arguments to one string under INPUT_KEY."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = False

    def add(self, arguments: str) -> str:
        """The text that these further `arguments` complete."""
        self._unread += arguments
        if not self._opened and (opening := _OPENING.match(self._unread)):
            self._unread, self._opened = self._unread[opening.end() :], True
        if not (self._opened and (whole := _WHOLE_CHARACTERS.match(self._unread))):
            return ""
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))
