"""A string's schema as a Lark terminal, for markup in which strings are not written as JSON."""

import re

from llguidance import regex_to_lark

from trueodds.server.encoding import Json

_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORTENED = "|".join(
    f"({_GROUP}(:{_GROUP}){{0,{before - 1}}})?::({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" for before in range(1, 7)
)
_IPV6 = f"({_GROUP}(:{_GROUP}){{7}}|{_SHORTENED})"
_PLAIN = f"([A-Za-z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_STEP = f"({_PLAIN}|[:@])"
_AUTHORITY = rf"(({_PLAIN}|:)*@)?({_PLAIN}*|\[{_IPV6}\])(:[0-9]*)?"
_PATH = f"(//{_AUTHORITY}(/{_STEP}*)*|/?({_STEP}+(/{_STEP}*)*)?)"
# The formats that llguidance enforces in JSON.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_DAYS}({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(\?({_STEP}|[/?])*)?(#({_STEP}|[/?])*)?",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]|.", re.DOTALL)


def lark_regex(regex: str) -> str:
    """With ASCII digits and word characters, as in JSON Schema."""
    return f"/{regex_to_lark(regex, use_ascii='dw')}/"


def string_conditions(plain: Json) -> list[str]:
    """Terminals that the string's text must all match, its `enum` aside."""
    conditions = [each for further in plain.get("allOf", ()) for each in string_conditions(further)]
    if plain.keys() & {"minLength", "maxLength"}:
        most = int(plain["maxLength"]) if "maxLength" in plain else ""
        conditions.append(f"/(?s:.{{{int(plain.get('minLength', 0))},{most}}})/")
    if "format" in plain:
        conditions.append(lark_regex(FORMATS[plain["format"]]))
    if "pattern" in plain:
        conditions.append(lark_regex("|".join(map(_searching, _branches(plain["pattern"])))))
    return conditions


def _branches(pattern: str) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    return branches


def _searching(branch: list[str]) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. A terminal matches the whole text."""
    before, after = ("" if anchor in branch else "(?s:.*)" for anchor in "^$")
    return f"{before}(?:{''.join(branch)}){after}"
