"""A Lark grammar as a regex, against llguidance's own reading of the grammar."""

import random

import pytest

from tests.server.structured.test_schemas import admitted
from trueodds.server.structured.lark_pattern import MAX_NESTING, lark_pattern
from trueodds.server.structured.parts import Refused
from trueodds.server.structured.schemas.strings import lark_regex

EDITS = r"""
// Changes to files, a line each.
start: "BEGIN" LF change+ "END" LF?
change: "+" /(.*)/ LF -> added
      | "-" name ["!"] LF
name: /[a-z\/]+/
%import common.LF
"""
SUMS = r"""
?start: sum
sum: sum "+" term | term
term: NUMBER | "(" sum ")" | "pi"i | DASH~2..3
DASH: "a".."c"
%import common.INT -> NUMBER
%ignore " "
"""
GRAMMARS = {
    EDITS: ['BEGIN\n+a "b" \\ é\n-a/b!\nEND', "BEGIN\n+\nEND\n"],
    SUMS: ["1+(PI+(22))+ab", "1 + 2", "+".join("1" * 40)],
    'start: "[" (item ("," item){0,2})? "]"\nitem: "\\x41" | "\\"" | start': ['[A,[],["]]'],
}


def as_regex(grammar):
    return f"start: {lark_regex(lark_pattern(grammar))}"


@pytest.mark.parametrize("grammar", GRAMMARS, ids=["edits", "sums", "lists"])
def test_the_regex_has_the_grammar_s_texts(grammar):
    source, good = random.Random(0), GRAMMARS[grammar]
    texts = list(good)
    for text in good * 150:
        at = source.randrange(1, len(text) - 1)
        texts.append(text[:at] + source.choice(["", *text.replace(" ", "")]) + text[at + source.randrange(2) :])
    expected = admitted(grammar, texts)
    assert expected[: len(good)] == good and len(expected) < len(texts)
    assert admitted(as_regex(grammar), texts) == expected


def test_nesting_has_a_limit():
    texts = ["(" * depth + "x" + ")" * depth for depth in (0, MAX_NESTING - 1, MAX_NESTING)]
    assert admitted(as_regex('start: "(" start ")" | "x"'), texts) == texts[:2]


@pytest.mark.parametrize(
    ("cause", "grammar"),
    [
        ("the rule b is missing", "start: b"),
        ("the rule start is missing", ""),
        ("not closed at line 2", 'start: a\na: ("x"'),
        ("not supported at line 1", "start: %json {}"),
        ("not supported at line 2", 'start: "a"\n%import secrets.KEY'),
        ("common has no SECRET", "start: SECRET\n%import common.SECRET"),
        *(("not supported at line 1", f'start: "a"{times}') for times in ("{1,2,3}", "{1 2}", "{ }")),
        *(("ends before it begins at line 1", f'start: "a"{times}') for times in ("{3,2}", "~3..0")),
        ("no text fits", "start: start"),
        ("too large", "start: r0\n" + "".join(f"r{at}: r{at + 1} r{at + 1}\n" for at in range(40)) + 'r40: "a"'),
    ],
)
def test_a_fault_is_named(cause, grammar):
    with pytest.raises(Refused, match=cause):
        lark_pattern(grammar)
