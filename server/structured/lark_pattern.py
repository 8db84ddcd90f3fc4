"""A Lark grammar as one regex. As a string's `pattern`, it holds however a call's format writes strings."""

import json
import re
from functools import cache

from trueodds.server.structured.loops import loop_head_recursion, loop_tail_recursion
from trueodds.server.structured.parts import Refused
from trueodds.server.structured.symbols import REPEATS, RuleReader, Symbol, Times

MAX_NESTING = 16
_NESTED_LENGTH = 2**16  # A rule nests in itself as deeply as fits in a regex of this length.
_MAX_LENGTH = 2**20
_TOKEN = re.compile(
    r"""(?:\s|(?://|\#)[^\n]*)*+(?P<token>
        "(?P<low>\\.[0-9a-fA-F]*|[^"\\])"\s*\.\.\s*"(?P<high>\\.[0-9a-fA-F]*|[^"\\])"
      | "(?P<text>(?:\\.|[^"\\\n])*+)"(?P<folded>i\b)?
      | /(?P<regex>(?:\\.|[^/\\])++)/(?P<flags>[ims]*)
      | (?P<times>~\s*[0-9]+(?:\s*\.\.\s*[0-9]+)?|\{[ ]*+(?:[0-9]+|[0-9]*[ ]*,[ ]*+[0-9]*)[ ]*\}|[*+]|\?(?![\w-]+\s*:))
      | ->\s*[\w-]+
      | %import\s+common(?P<imported>\.\w+(?:\s*->\s*\w+)?|\s*\([\w\s,]*\))
      | [?!]?(?P<name>[A-Za-z_][\w-]*)(?P<defines>(?:\.-?[0-9]+)?\s*:)?
      | %\w+
      | .?
    )""",
    re.VERBOSE | re.DOTALL,
)
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = rf"(?:[0-9]+[eE][+-]?[0-9]+|{_DECIMAL}(?:[eE][+-]?[0-9]+)?)"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"/\*[^*]*\*+(?:[^/*][^*]*\*+)*/",
}


class _TooLong(Exception):
    pass


def lark_pattern(text: str) -> str:
    """Without anchors. Raises Refused, with the line at fault."""
    start, pattern, limit = _Reader(text).start(), None, _MAX_LENGTH
    for nesting in range(MAX_NESTING):
        try:
            deeper = _unrolled(start, nesting, limit)
        except (_TooLong, RecursionError):
            break
        if deeper is not None and deeper == pattern:
            break
        pattern, limit = deeper, _NESTED_LENGTH
    if pattern is None:
        raise Refused("it is too large, or no text fits it")
    return pattern


def _unrolled(start: Symbol, nesting: int, limit: int) -> str | None:
    """The texts in which rules are entered again, from inside themselves, at most `nesting` times in a row."""

    @cache
    def regex(symbol: Symbol, entered: frozenset[Symbol], left: int) -> str | None:
        if symbol.characters:
            return symbol.characters
        if symbol in entered:
            return regex(symbol, frozenset(), left - 1) if left else None
        parts = [regex(part, entered | {symbol} if symbol.named else entered, left) for part in symbol.parts]
        found = [part for part in parts if part is not None]
        if not found if symbol.one_of else None in parts:
            return "" if symbol.least == 0 else None
        if sum(map(len, found)) > limit:
            raise _TooLong
        body = f"(?:{'|'.join(found)})" if symbol.one_of else "".join(found)
        return body if symbol.least == symbol.most == 1 else f"(?:{body}){{{symbol.least},{symbol.most or ''}}}"

    return regex(start, frozenset(), nesting)


class _Reader(RuleReader):
    """Reads into symbols whose `characters` may be any regex."""

    def __init__(self, text: str) -> None:
        super().__init__(text, (token for token in _TOKEN.finditer(text) if not token["token"].startswith("->")))
        self._ignored = Symbol(one_of=True)
        self._skip = Symbol([self._ignored], least=0, most=None)
        self._in_terminal = False

    def start(self) -> Symbol:
        start = self._rule("start")
        while self._next["token"]:
            self._statement()
        self._check_rules()
        for rule in self._rules.values():
            loop_head_recursion(rule)
            loop_tail_recursion(rule)
        return Symbol([start, self._skip])

    def _statement(self) -> None:
        token = self._next
        if token["defines"]:
            self._in_terminal = _is_terminal(self._take()["name"])
            self._rule(token["name"]).parts = [self._alternatives()]
        elif token["token"] == "%ignore":
            self._in_terminal = bool(self._take())
            self._ignored.parts.append(self._alternatives())
        elif token["imported"]:
            for name, alias in re.findall(r"(\w+)(?:\s*->\s*(\w+))?", token["imported"]):
                regex = _COMMON.get(name) or self._fail(f"common has no {name}")
                self._rule(alias or name).parts = [Symbol(characters=f"(?:{regex})")]
            self._take()
        else:
            self._fail("this is not supported")

    def _times(self) -> Times | None:
        if not (text := self._next["times"]) or text in REPEATS:
            return REPEATS.get(text)
        least, separator, most = re.sub(r"[~{} \t]", "", text).replace("..", ",").partition(",")
        return int(least or 0), int(most) if most else None if separator else int(least or 0)

    def _item(self) -> Symbol | None:
        token = self._next
        if token["token"] in ("(", "["):
            self._take()
            group = self._alternatives()
            if token["token"] + self._next["token"] not in ("()", "[]"):
                self._fail("a bracket is not closed")
            return Symbol([group], least=int(token["token"] == "("))
        if token["name"] and not token["defines"]:
            lexeme = self._rule(token["name"])
            if not _is_terminal(token["name"]):
                return lexeme
        elif token["regex"]:
            regex = re.sub(r"\\(.)", lambda escape: "/" if escape[1] == "/" else escape[0], token["regex"])
            lexeme = Symbol(characters=f"(?{token['flags']}:{regex})")
        elif token["low"]:
            lexeme = Symbol(characters=f"[{self._spelled(token['low'])}-{self._spelled(token['high'])}]")
        elif token["text"] is not None:
            lexeme = Symbol(characters=f"(?{token['folded'] or ''}:{self._spelled(token['text'])})")
        else:
            return None
        return lexeme if self._in_terminal else Symbol([self._skip, lexeme])

    def _spelled(self, text: str) -> str:
        try:
            characters = json.loads('"' + re.sub(r"\\(.)", _as_json_escape, text) + '"', strict=False)
        except ValueError:
            self._fail("a string has an unknown escape")
        return "".join(each if each.isalnum() or each == " " else rf"\x{{{ord(each):x}}}" for each in characters)


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _as_json_escape(escape: re.Match[str]) -> str:
    return {"x": r"\u00", "'": "'"}.get(escape[1], escape[0])
