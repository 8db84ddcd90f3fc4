import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.asking import HI, post, refusal
from tests.server.process import wait_until_idle
from tests.server.training.asking import MAX_LORAS, SLOW, begun, change, load, odds, streamed

ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 8, "temperature": 0},
    "/v1/chat/completions": {"messages": HI, "max_tokens": 8, "temperature": 0},
    "/v1/messages": {"messages": HI, "max_tokens": 8, "temperature": 0},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16, "temperature": 0},
    "/inference/v1/generate": {"token_ids": [5, 6], "max_tokens": 8, "temperature": 0},
    "/v1/logprobs": {"prompt": "Hi", "continuations": ["a", "b"]},
    "/v1/decisions": {"input": "Hi", "questions": [{"type": "predicate", "instructions": "Is it?"}]},
}


def result(reply):
    if "output" in reply:
        return reply["output"][0]["content"]
    if "choices" in reply:
        return reply["choices"][0] | {"weight_versions": None}
    return next(reply[name] for name in ("content", "data", "answers") if name in reply)


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_takes_an_adapter_as_its_model_and_names_its_version(path, admin, user):
    version = load(admin, "b", "b")["weight_version"]
    base, a, b, again = (change(user, path, model=name, **ROUTES[path]) for name in ("tiny", "a", "b", "b"))
    assert result(b) == result(again) and result(a) != result(base) != result(b)
    assert [reply["model"] for reply in (base, a, b)] == ["tiny", "a", "b"]
    assert len({reply["system_fingerprint"] for reply in (base, a, b, again)}) == 3
    assert b["weight_version"] == version > base["weight_version"]


def test_adapters_are_listed_until_they_are_unloaded(admin, user):
    load(admin, "team/b", "b")
    cards = user.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("tiny", None), ("a", "tiny"), ("team/b", "tiny")]
    assert user.get("/v1/models/team/b").json() == cards[2]
    assert user.post("/tokenize", json={"model": "team/b", "prompt": "Hi"}).status_code == 200
    change(admin, "/v1/unload_lora_adapter", lora_name="team/b")
    assert refusal(user, 404, model="team/b", prompt="Hi")["message"].endswith("has 'tiny' or 'a'.")
    change(admin, "/v1/unload_lora_adapter", 404, lora_name="team/b")


def test_adapters_and_the_base_have_the_same_bits_together(admin, user):
    load(admin, "b", "b")
    models = ["tiny", "a", "b"] * 2
    alone = [odds(user, model, max_tokens=12, cache_salt=str(at)) for at, model in enumerate(models)]
    with ThreadPoolExecutor(len(models)) as pool:
        assert list(pool.map(lambda model: odds(user, model, max_tokens=12), models)) == alone


def test_a_replaced_adapter_leaves_nothing_in_the_cache(admin, user):
    scored = {"prompt": list(range(5, 60)), "echo": True}
    load(admin, "policy", "c")
    expected = odds(user, "policy", cache_salt="apart", **scored)
    load(admin, "policy", "b", load_inplace=True)
    assert odds(user, "policy", **scored) != expected
    assert "load_inplace" in load(admin, "policy", "c", status=400)["error"]["message"]
    change(admin, "/load_lora_adapter", lora_name="policy", lora_path="c")
    assert odds(user, "policy", **scored) == expected


def test_a_stream_keeps_its_adapter_through_an_unload_and_its_files_going(admin, user, folder):
    version = load(admin, "policy", shutil.copytree(folder / "b", folder / "doomed"))["weight_version"]
    expected = odds(user, "policy", max_tokens=40)
    with begun(user, model="policy", max_tokens=40) as rest:
        change(admin, "/pause?mode=keep")
        change(admin, "/v1/unload_lora_adapter", lora_name="policy")
        shutil.rmtree(folder / "doomed")
        load(admin, "policy", "c")
        change(admin, "/resume")
        chunks = rest()
    assert streamed(chunks) == expected
    assert {chunk["weight_version"] for chunk in chunks} == {version}


def test_only_open_requests_hold_an_unloaded_adapter(admin, user):
    """Not their idle connections, nor the errors of those that failed."""
    for _ in range(3):
        with ExitStack() as streams:
            for _ in range(2 * MAX_LORAS - 1):
                load(admin, "policy", "b", load_inplace=True)
                refusal(user, model="policy", prompt=[10**6])
                post(user, **SLOW, model="policy", max_tokens=1)
                streams.enter_context(begun(user, model="policy"))
            assert (
                "held by open requests" in load(admin, "policy", "b", load_inplace=True, status=503)["error"]["message"]
            )
        wait_until_idle(user)


@pytest.mark.parametrize(
    ("name", "path", "param", "cause"),
    [
        ("tiny", "b", "lora_name", "the base model's name"),
        ("x\ny", "b", "lora_name", "printable"),
        ("x" * 257, "b", "lora_name", "1 to 256"),
        ("x", "first", "lora_path", "no adapter_config.json"),
        ("x", "nowhere", "lora_path", "There is no folder"),
        ("x", "org/name", "lora_path", "There is no folder"),
        ("x", "n" * 4000, "lora_path", "There is no folder"),
        ("x", "b\0", "lora_path", "null"),
    ],
    ids=lambda it: it[:12].encode("unicode_escape").decode(),
)
def test_a_bad_load_names_its_cause(name, path, param, cause, admin):
    error = load(admin, name, path, status=400)["error"]
    assert error["param"] == param and cause in error["message"]


def test_no_adapter_is_evicted_in_silence(admin, user):
    load(admin, "b", "b")
    assert "--max-loras" in load(admin, "c", "c", status=400)["error"]["message"]
    assert odds(user, "a") != odds(user, "b")
