"""GBNF is a grammar of characters: the lexer that enforces it must not show."""

import random
import re
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.server.asking import choice
from tests.server.structured.serving import says
from trueodds.server.structured.gbnf import read_gbnf
from trueodds.server.structured.lexemes import to_lark

BYTES = LLTokenizer("byte")
LONGEST = 5
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in product("abc", repeat=length)]
JSON = r"""
root    ::= "{" gap (member ("," gap member)*)? "}" gap
member  ::= text ":" gap value
value   ::= root | list | text | "-"? [0-9]+ gap | ("true" | "false" | "null") gap
list    ::= "[" gap (value ("," gap value)*)? "]" gap
text    ::= "\"" ([^"\\] | "\\" ["\\nt])* "\"" gap
"""


def accepted(gbnf, texts):
    start = LLMatcher(BYTES, to_lark(read_gbnf(gbnf)), log_level=0)
    assert not start.is_error(), start.get_error()

    def accepts(text):
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()

    return list(filter(accepts, texts))


def joined(left, right):
    return {one + other for one in left for other in right if len(one + other) <= LONGEST}


def repeated(texts, least, most):
    found, run = set(), {""}
    for count in range((LONGEST + least if most is None else most) + 1):
        found |= run if count >= least else set()
        run = joined(run, texts)
    return found


def expression(source, names, depth):
    """Random GBNF, and a function from each rule's texts to its own."""
    kind = source.choice(
        ["text", "class", "rule", *["sequence", "sequence", "choice", "repeat", "repeat"] * (depth > 0)]
    )
    if kind == "text":
        text = "".join(source.choices("abc", k=source.randrange(4)))
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        spelled, letters = source.choice([("[ab]", "ab"), ("[^a]", "bc"), ("[b-c]", "bc"), (".", "abc")])
        return spelled, lambda rules: set(letters)
    if kind == "rule":
        name = source.choice(names)
        return name, lambda rules: rules[name]
    (left, lefts), (right, rights) = (expression(source, names, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{left} {right}", lambda rules: joined(lefts(rules), rights(rules))
    if kind == "choice":
        return f"({left} | {right})", lambda rules: lefts(rules) | rights(rules)
    signs = {
        "*": (0, None),
        "+": (1, None),
        "?": (0, 1),
        "{2}": (2, 2),
        "{0}": (0, 0),
        "{1,3}": (1, 3),
        "{2,}": (2, None),
    }
    sign = source.choice(list(signs))
    return f"({left}){sign}", lambda rules: repeated(lefts(rules), *signs[sign])


@pytest.mark.parametrize("seed", range(4))
def test_a_random_grammar_accepts_its_own_texts_and_no_others(seed):
    source, names = random.Random(seed), ["root", "one", "two"]
    for _ in range(40):
        # Each rule can end without another, and the last may or may not lead back.
        bodies = {name: expression(source, names[source.randrange(3) :], 3) for name in names[:2]}
        bodies["two"] = source.choice([("[ab]+", lambda rules: repeated("ab", 1, None)), expression(source, names, 2)])
        gbnf = "\n".join(f'{name} ::= {body} | "c"' for name, (body, _) in bodies.items())
        rules, before = {name: set() for name in names}, None
        while rules != before:
            rules, before = {name: texts(rules) | {"c"} for name, (_, texts) in bodies.items()}, rules
        assert set(accepted(gbnf, TEXTS)) == rules["root"], gbnf


@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["s", "cat"]),
        ('root ::= word "s" | "(" root ")"\nword ::= [a-z]+', ["cats", "((ss))"], ["(s)", "cat"]),
        ('root ::= "a" "bc" | "ab" root', ["abc", "ababc"], ["ab"]),
        ("root ::= .+", ["a\n🦊"], [""]),
        (r'root ::= "\u00e9\x41\U0001F98A\[\t" [\xe0-\u00ff]', ["éA🦊[\tü"], ["éA🦊[\tu"]),
        (r"root ::= [a\-c&&~^[/+-]+", ["a-c&~^[/+"], ["b", ","]),
        (r"root ::= [\x00-\uFFFF] [^\uD800-\uDFFF]", ["日🦊"], ["🦊🦊"]),
        ('root ::= a-b aB a_b # "d"\na-b ::= "a"\naB ::= "b"\na_b ::=\n  "#" |\n  (\n"c"\n)', ["ab#", "abc"], ["abd"]),
        ('root ::= "ab"{ 2 , }? |', ["", "abab", "ababab"], ["ab", "abb"]),
        ('root ::= [^]{2, # and\n 3} "\\uD83E\\uDD8A"', ["a]🦊"], ["a🦊"]),
        ('root ::= "a\nb"', ["a\nb"], ["ab"]),
    ],
)
def test_it_is_read_as_llama_cpp_reads_it(gbnf, good, bad):
    assert accepted(gbnf, good + bad) == good


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        (JSON + r"gap ::= [ \n]{0,8}", '{"a": [1, {"b\\"": null}] , "": "{ x"}'),
        (JSON + r"gap ::= ([ \n] gap)?", '{"a": [1, {"b\\"": null}] , "": "{ x"}'),
        ('root ::= (text | "(" root ")")*\ntext ::= [^()]+', "a (b (c)) d"),
        ('root ::= item+\nitem ::= [^*]{1,100} | bold\nbold ::= "**" root "**"', "a **b** c"),
        ("root ::= text root?\ntext ::= [^.]+", "a b"),
        ('root ::= "<" [a-z]+ ">" ([^<]+ | root)* "</" [a-z]+ ">"', "<p>a <b>c</b> > d</p>"),
    ],
)
def test_free_text_stays_inside_a_lexeme(gbnf, text):
    """By characters, each mask there would take milliseconds."""
    assert accepted(gbnf, [text]) == [text]
    lark = to_lark(read_gbnf(gbnf))
    [free_text] = re.findall(r"^(\w+): /\[\^", lark, re.MULTILINE)
    assert not re.search(rf"^r\d+:.*\b{free_text}\b", lark, re.MULTILINE)


WORDS = " | ".join(f'"{"".join(letters)}"' for letters in product("abcdefg", repeat=4))


@pytest.mark.parametrize(
    ("gbnf", "text"),
    [
        ('root ::= (text ("(" root ")")?)*\ntext ::= [^()]+', "Some words, and more (with an aside)"),
        (f'root ::= word root "!" | "."\nword ::= "a" | {WORDS}', "aabcd.!!"),
    ],
    ids=["free text", "many words"],
)
@pytest.mark.slow
def test_what_is_matched_by_characters_fits_the_limits_on_a_real_vocabulary(http, gbnf, text):
    assert choice(http, prompt="Say:", max_tokens=20, grammar=gbnf, **says(text))["text"] == text


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('word ::= "a"', "the rule root is missing"),
        ("root ::= word", "the rule word is missing"),
        ('root ::= "a"\nb ::= "c', "not GBNF at line 2, '\"c'"),
        ('root ::= ("a"', "a ) is missing"),
        ('root ::= * "a"', "not GBNF at line 1"),
        (r"root ::= [\d]", r"\d is no escape"),
        ("root ::= [z-a]", "no character can match"),
        ('root ::= "a"{3,2}', "ends before it begins"),
        ("root ::= <think>", "needs Lark"),
    ],
)
def test_a_fault_is_named(gbnf, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        read_gbnf(gbnf)
