import asyncio
import random
import threading

import pytest

from tests.server.structured.vocabulary import (
    ADDED,
    ENDINGS,
    PADDING,
    SPECIAL,
    allowed,
    described,
    matches,
    small_tokenizer,
)
from trueodds.sampling import grammar as grammar_module
from trueodds.sampling.errors import InvalidRequest, SteeringFault
from trueodds.server.api.shared.demands import structured_part
from trueodds.server.config import Limits
from trueodds.server.structured import grammars as grammars_module
from trueodds.server.structured.grammars import Grammars
from trueodds.server.structured.parts import json_part
from trueodds.server.structured.recipe import Recipe
from trueodds.server.structured.trial import TooSlow, Trial
from trueodds.server.structured.trial_pool import WORKERS
from trueodds.server.wire.structured import StructuredOutputs

TOKENIZER = small_tokenizer(marker_tokens=True)
WIDTH = len(TOKENIZER) + PADDING


@pytest.fixture(scope="module")
def grammars():
    grammars = Grammars(*described(TOKENIZER), ENDINGS, Limits())
    yield grammars
    grammars.close()


def compiled(grammars, **option):
    part = structured_part(StructuredOutputs.model_validate(option))
    return asyncio.run(grammars.compile(Recipe(part), "structured_outputs"))[0]


def refusal(grammars, **option):
    with pytest.raises(InvalidRequest) as raised:
        compiled(grammars, **option)
    assert raised.value.param == "structured_outputs"
    return str(raised.value)


@pytest.mark.parametrize(
    ("option", "good", "bad"),
    [
        ({"json_object": True}, ["{}", '{"a": [1, "\\u00e9"]}'], ["[]", " {}", "{} ", '{"a": "\\ud83e"}']),
        ({"json": '{"type": "integer", "maximum": 20}'}, ["20", "-3"], ["21", "2.5", ""]),
        ({"regex": r"^\d{2}/[a-c]+$"}, ["12/abc"], ["1/a", "12/", "١٢/a"]),
        ({"choice": ["no", "not", "", '"🦊\\\n\x7f']}, ["no", "not", "", '"🦊\\\n\x7f'], ["n", "note"]),
        ({"grammar": 'start: "(" start ")" | "x"'}, ["((x))"], ["((x)"]),
        ({"grammar": '\ufeffroot ::= start "s"\r\nstart ::= [a-z]+\r\n'}, ["cats", "ss"], ["s", "cat"]),
        ({"grammar": 'root ::= "a" digit+\ndigit ::= [0-9]'}, ["a12"], ["a"]),
    ],
)
def test_each_kind_of_grammar(grammars, option, good, bad):
    grammar = compiled(grammars, **option)
    assert [text for text in good + bad if matches(grammar, TOKENIZER, text)] == good


A, B = {"properties": {"a": {}}}, {"properties": {"b": {}}}


@pytest.mark.parametrize(
    ("schema", "text", "fits"),
    [
        (A, '{"a": 1}', True),
        (A, '{"a": 1, "b": 2}', False),
        ({"items": {"anyOf": [{"$ref": "#/$defs/A"}]}, "$defs": {"A": A}}, '[{"b": 2}]', False),
        ({"properties": {"allOf": A}}, '{"allOf": {"b": 2}}', False),
        ({"const": A}, '{"properties": {"a": {}}}', True),
        (A | {"additionalProperties": True}, '{"a": 1, "b": 2}', True),
        (A | {"required": ["b"]}, '{"a": 1, "b": 2}', True),
        ({"allOf": [A, B]}, '{"a": 1, "b": 2}', True),
        (A | {"anyOf": [B]}, '{"a": 1, "b": 2}', True),
    ],
)
def test_an_object_takes_only_the_keys_that_it_lists_unless_it_needs_others(grammars, schema, text, fits):
    assert matches(compiled(grammars, json=schema), TOKENIZER, text) == fits


@pytest.mark.parametrize("gap", range(6))
def test_a_gap_holds_at_most_eight_characters(grammars, gap):
    grammar = compiled(grammars, json={"type": "object", "x-guidance": {"whitespace_pattern": " +"}})
    pieces = ["{", '"a"', ":", "[", "1", "]", "}"]
    for space, fits in ((" \n\t\r" * 2, True), (" " * 9, False)):
        assert matches(grammar, TOKENIZER, "".join([*pieces[: gap + 1], space, *pieces[gap + 1 :]])) == fits


def test_a_finished_grammar_allows_every_ending_and_nothing_else(grammars):
    matcher = compiled(grammars, choice=["a"]).start()
    assert not set(ENDINGS) & set(allowed(matcher, WIDTH))
    matcher.accept(TOKENIZER.convert_tokens_to_ids("a"))
    assert list(allowed(matcher, WIDTH)) == ENDINGS


def test_free_text_allows_every_added_token_but_the_special_ones_and_no_padding(grammars):
    tokens = set(allowed(compiled(grammars, regex=".+").start(), WIDTH))
    assert len(tokens) > 100 and max(tokens) < len(TOKENIZER)
    assert {text for text, token in TOKENIZER.get_added_vocab().items() if token in tokens} == set(ADDED)


@pytest.mark.parametrize(
    ("option", "good", "bad"),
    [
        ({"json": {"type": "string"}}, ['"<think> is markup"'], [f'"{SPECIAL[-1]}"']),
        ({"choice": ["<think>", SPECIAL[-1]]}, ["<think>"], ["</think>", SPECIAL[-1]]),
        ({"grammar": 'start: "<think>" /<think>/ // <tool_call>'}, ["<think><think>"], ["<think>"]),
        ({"grammar": 'start: <think> /.*/ </think> "!"'}, ["<think>Hm.</think>!"], ["<think>Hm.</think>?"]),
        ({"grammar": f"start: {SPECIAL[-1]}"}, [SPECIAL[-1]], ["<think>"]),
    ],
)
def test_an_ordinary_added_token_is_text_and_can_still_be_named(grammars, option, good, bad):
    grammar = compiled(grammars, **option)
    assert [text for text in good + bad if matches(grammar, TOKENIZER, text)] == good


def test_a_request_has_a_lexer_budget_of_its_own(monkeypatch):
    """This regex needs a new lexer state for nearly every text."""
    monkeypatch.setattr(grammar_module, "MAX_LEXER_STATES", 400)
    grammars = Grammars(*described(TOKENIZER), ENDINGS, Limits())
    source = random.Random(0)
    witness, greedy = (compiled(grammars, regex="[ab]*a[ab]{19}") for _ in range(2))
    with pytest.raises(SteeringFault):
        matches(greedy, TOKENIZER, "".join(source.choices("ab", k=2000)))
    for grammar in (witness, compiled(grammars, regex="[ab]*a[ab]{19}")):
        assert matches(grammar, TOKENIZER, "a" + "".join(source.choices("ab", k=19)))
    grammars.close()


def test_a_grammar_that_has_had_its_trial_waits_for_no_other(grammars, monkeypatch):
    run = Trial.run
    known, released = Recipe(json_part({"const": "known"})), threading.Event()

    async def ask():
        await grammars.compile(known, "tools")
        monkeypatch.setattr(Trial, "run", lambda self, source: released.wait() and run(self, source))
        sources = [Recipe(json_part({"const": count})) for count in range(WORKERS)]
        slow = asyncio.gather(*(grammars.compile(source, "tools") for source in sources))
        await asyncio.sleep(0)
        try:
            return await asyncio.wait_for(grammars.compile(known, "tools"), 60)
        finally:
            released.set()
            await slow

    assert matches(asyncio.run(ask())[0], TOKENIZER, '"known"')


def test_a_token_outside_the_grammar_faults_that_sequence_alone(grammars):
    grammar = compiled(grammars, choice=["a"])
    with pytest.raises(SteeringFault):
        grammar.start().accept(TOKENIZER.convert_tokens_to_ids("b"))
    assert matches(grammar, TOKENIZER, "a")


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("uniqueItems", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        ("not", {"properties": {"a": {"not": {"const": "a"}}}}),
        ("if", {"if": {"type": "string"}, "then": {"maxLength": 1}}),
        ("contains", {"contains": {"type": "string"}}),
        ("propertyNames", {"propertyNames": {"format": "uuid"}}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("format", {"type": "string", "format": "regex"}),
        ("pattern", {"type": "string", "pattern": "(?=a)b"}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("$ref", {"$ref": "other.json"}),
        ("maximum", {"type": "integer", "minimum": 3, "maximum": 1}),
    ],
)
def test_what_cannot_be_enforced_is_named(grammars, keyword, schema):
    assert keyword in refusal(grammars, json=schema)


@pytest.mark.parametrize(
    ("cause", "option"),
    [
        ("no token", {"json": {"$ref": "#"}}),
        ("missing", {"grammar": "start: missing"}),
        ("temperature", {"grammar": "start: word\nword[temperature=0.1]: /[a-z]+/"}),
        ("cannot be enforced", {"grammar": 'root ::= "a'}),
        ("nest too deeply", {"grammar": "root ::= " + "(" * 5000}),
        ("regex", {"regex": "(a"}),
    ],
)
def test_a_broken_grammar_is_refused(grammars, cause, option):
    assert cause in refusal(grammars, **option)


def test_a_schema_that_overflows_the_stack_leaves_the_server_alive(grammars):
    def chain(links):
        definitions = {str(link): {"type": "array", "items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(links)}
        return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {}}}

    assert "nest too deeply" in refusal(grammars, json=chain(12_000))
    assert matches(compiled(grammars, json=chain(300)), TOKENIZER, "[[]]")


def test_the_limits_are_named():
    grammars = Grammars(*described(TOKENIZER), ENDINGS, Limits(max_grammar_bytes=500_000, max_grammar_seconds=0.1))
    assert "--max-grammar-bytes" in refusal(grammars, choice=["x" * 500_000])
    slow = {"properties": {f"key{index}": {"type": "integer", "maximum": 10**9 + index} for index in range(8000)}}
    assert "--max-grammar-seconds" in refusal(grammars, json=slow)
    endless = {"properties": {"a": {"type": "integer", "multipleOf": 123456789}}}
    assert "--max-grammar-seconds" in refusal(grammars, json=endless)
    grammars.close()


def test_the_cache_shares_and_forgets(grammars, monkeypatch):
    monkeypatch.setattr(grammars_module, "CACHED_GRAMMARS", 2)
    tried, run = [], Trial.run
    monkeypatch.setattr(Trial, "run", lambda self, source: tried.append(choice) or run(self, source))
    for choice in "121312":
        assert matches(compiled(grammars, choice=[choice]), TOKENIZER, choice)
    assert tried == list("1232")


def test_a_cancelled_request_leaves_the_grammar_to_the_others(grammars):
    source = Recipe(json_part({"const": "not yet cached"}))

    async def race():
        leaving, staying = (asyncio.create_task(grammars.compile(source, "response_format")) for _ in range(2))
        await asyncio.sleep(0)
        leaving.cancel()
        return await staying

    assert len(allowed(asyncio.run(race())[0].start(), WIDTH)) == 1


def endless(number):
    return Recipe(json_part({"properties": {f"a{number}": {"type": "integer", "multipleOf": 123456789}}}))


def test_slow_grammars_hold_up_no_quick_one_and_stop_when_their_clients_leave(monkeypatch):
    grammars, run, at_work = Grammars(*described(TOKENIZER), ENDINGS, Limits(max_grammar_seconds=600)), Trial.run, []

    def record(trial, recipe):
        if b"multipleOf" in recipe and trial._seconds < 600:
            raise TooSlow
        at_work.append(recipe)
        try:
            return run(trial, recipe)
        finally:
            at_work.remove(recipe)

    async def main():
        slow = [asyncio.create_task(grammars.compile(endless(number), "tools")) for number in range(3 * WORKERS)]
        while len(at_work) < WORKERS:
            await asyncio.sleep(0.01)
        await grammars.compile(Recipe(json_part({"const": 1})), "tools")
        assert not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()}, timeout=60)
        assert not at_work and len(grammars._cache) == 1

    monkeypatch.setattr(Trial, "run", record)
    asyncio.run(main())
    grammars.close()


def test_a_model_that_cannot_end_is_refused_a_grammar():
    assert "end-of-sequence" in refusal(Grammars(*described(TOKENIZER), [], Limits()), choice=["a"])
