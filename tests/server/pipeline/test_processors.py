"""Only the operator adds a processor, and a request's JSON is checked against its constructor."""

import json
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import pytest

from trueodds.engine import InvalidRequest, SamplingParams, StartupError
from trueodds.server.pipeline.arguments import Arguments
from trueodds.server.pipeline.processors import (
    ENTRY_POINT_GROUP,
    MAX_PER_REQUEST,
    ProcessorRegistry,
)

SOURCE = textwrap.dedent("""
    from __future__ import annotations

    from dataclasses import dataclass


    @dataclass
    class Favour:
        token: int

        def __call__(self, input_ids, logits):
            logits[self.token] += 100
""")


class Typed:
    """Takes one of
    each kind.

    This paragraph is not listed.
    """

    def __init__(
        self,
        count: int,
        scale: float = 1.0,
        ids: Sequence[int] = (),
        weights: Mapping[int, float] | None = None,
        side: Literal["left", "right"] = "left",
        loose=None,
        *,
        seed: int,
    ):
        self.arguments = count, scale, ids, weights, side, loose, seed


TYPED = f"typed={__name__}:Typed"


@pytest.fixture(scope="module")
def engine(load):
    return load()


def reply(engine, registry, *requested):
    params = SamplingParams(max_tokens=3, seed=0, logits_processors=registry.resolve(requested))
    return engine.generate([[5]], params)[0].token_ids


def install(folder, monkeypatch, entry_points):
    """Lays a package out as pip does."""
    (folder / "favours-1.0.dist-info").mkdir()
    (folder / "favours-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: favours\nVersion: 1.0\n")
    (folder / "favours-1.0.dist-info/entry_points.txt").write_text("\n".join([f"[{ENTRY_POINT_GROUP}]", *entry_points]))
    (folder / "favours.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(folder)


def test_a_processor_from_a_file(engine, tmp_path):
    (tmp_path / "json.py").write_text(SOURCE)  # Its name must not shadow a module.
    registry = ProcessorRegistry([f"favour={tmp_path}/json.py:Favour"])
    assert reply(engine, registry, ("favour", {"token": 77})) == [77] * 3
    assert __import__("json") is json
    with pytest.raises(InvalidRequest, match="token: Input should be a valid integer"):
        registry.factory("favour", {"token": "77"})


def test_a_processor_from_an_installed_package(engine, tmp_path, monkeypatch, caplog):
    install(tmp_path, monkeypatch, ["favour = favours:Favour", "broken = favours:Missing", "xtc = favours:Favour"])
    registry = ProcessorRegistry()
    assert reply(engine, registry, ("favour", {"token": 78})) == [78] * 3
    listed = {entry["name"]: entry for entry in registry.describe()}
    assert "broken" not in listed and "threshold" in listed["xtc"]["args_schema"]["properties"]
    assert "'broken'" in caplog.text and "'xtc'" in caplog.text


def test_a_default_runs_on_every_request_and_has_the_last_word(engine):
    registry = ProcessorRegistry(defaults=['force_text={"text": "xyz"}'])
    spelled = engine.checkpoint.tokenizer.encode("xyz")
    assert reply(engine, registry) == reply(engine, registry, ("hello_world", None)) == spelled
    assert [entry["name"] for entry in registry.describe() if entry["default"]] == ["force_text"]


@pytest.mark.parametrize(
    ("specs", "defaults", "message"),
    [
        (["Typed"], [], "must be NAME=module:Class"),
        (["a=missing.py:A"], [], "Cannot load logits processor 'a' from missing.py:A: FileNotFoundError"),
        (["a=no_such_module:A"], [], "ModuleNotFoundError"),
        (["a=json:Missing"], [], "AttributeError"),
        (["a=math:pi"], [], "not a callable"),
        ([TYPED, TYPED], [], "registered twice"),
        ([], ["nobody"], "Unknown logits processor 'nobody'"),
        ([], ["xtc=[1]"], "must be a JSON object"),
        ([], ["force_text"], "text is required"),
        ([], ['temperature={"temperature": 0}'], "must be above 0"),
    ],
)
def test_the_operator_s_mistake_gets_one_line(specs, defaults, message):
    with pytest.raises(StartupError, match=message) as refusal:
        ProcessorRegistry(specs, defaults).check_defaults(tokenizer=None)
    assert "\n" not in str(refusal.value)


def test_json_becomes_what_the_constructor_declares():
    args = {"count": 2.0, "scale": 3, "ids": [1], "weights": {"7": 1}, "side": None, "loose": {"a": [None]}}
    factory = ProcessorRegistry([TYPED]).factory("typed", args)
    first, second = (factory(tokenizer=None, seed=seed).arguments for seed in (8, 9))
    assert repr(first) == repr((2, 3.0, [1], {7: 1.0}, "left", {"a": [None]}, 8))
    assert first[2] is not second[2], "Two choices share one list."


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (Iterable[int], [1, 2], ["x"]),
        (Collection[int] | None, [1, 2], ["x"]),
        (set[int], [2, 2], 2),
        (tuple[int, ...], [1], [1.5]),
        (tuple[int, int], [1, 2, "three"], "12"),
        (dict[str, Path], {"a": "b"}, ["a"]),
        (list[bytes | int], ["a", {}], "a"),
    ],
)
def test_an_argument_arrives_as_json_has_it(hint, good, bad):
    def factory(value: hint): ...

    assert repr(Arguments(factory).read({"value": good})) == repr({"value": good})
    with pytest.raises(ValueError, match=r"^value"):
        Arguments(factory).read({"value": bad})


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        ([("json.loads", None)], "Unknown logits processor 'json.loads'. This server has: dry, force_text,"),
        ([("typed", {})], "count is required"),
        ([("typed", {"count": True})], "count: Input should be a valid integer"),
        ([("typed", {"count": 1.5})], "count: Input should be a valid integer"),
        ([("typed", {"count": 1, "scale": 10**400})], "scale: Input should be a finite number"),
        ([("typed", {"count": 1, "ids": [1, "2"]})], r"ids\.1: Input should be a valid integer"),
        ([("typed", {"count": 1, "weights": {"cat": 1}})], "weights.cat.*valid integer"),
        ([("typed", {"count": 1, "side": "up"})], "side: Input should be 'left' or 'right'"),
        ([("typed", {"count": 1, "seed": 4})], "seed is supplied by the server"),
        ([("typed", {"count": 1, "cuont": 4})], "'cuont' is not an argument; it takes count, scale,"),
        ([("xtc", None)] * (MAX_PER_REQUEST + 1), f"the limit is {MAX_PER_REQUEST}"),
    ],
)
def test_a_request_s_mistake_is_named(requested, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        ProcessorRegistry([TYPED]).resolve(requested)
    assert refusal.value.param == "logits_processors"


def test_the_listing_is_json_with_each_schema():
    listed = {entry["name"]: entry for entry in json.loads(json.dumps(ProcessorRegistry([TYPED]).describe()))}
    assert {"dry", "force_text", "hello_world", "temperature", "top_n_sigma", "xtc"} < set(listed)
    assert listed["typed"]["description"] == "Takes one of each kind."
    schema = listed["typed"]["args_schema"]
    assert (schema["required"], schema["additionalProperties"]) == (["count"], False)
    assert list(schema["properties"]) == ["count", "scale", "ids", "weights", "side", "loose"]
    assert schema["properties"]["ids"] == {"type": "array", "items": {"type": "integer"}, "default": []}


def test_a_type_that_json_has_no_word_for_is_left_to_the_constructor(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from __future__ import annotations\nimport torch\n"
        "def odd(ends: int | torch.Tensor, hidden: OnlyForTypeCheckers, pair: tuple[int, int], **more):\n"
        "    return ends, hidden, pair, more\n"
    )
    args = {"ends": [1.0], "hidden": 2.0, "pair": [3.0, 4], "other": 5.0}
    built = ProcessorRegistry([f"odd={tmp_path}/odd.py:odd"]).factory("odd", args)(tokenizer=None, seed=0)
    assert repr(built) == repr(([1.0], 2.0, [3.0, 4], {"other": 5.0}))
