"""Every route gets hostile requests. For a longer hunt: FUZZ_EXAMPLES=2000 FUZZ_SEED=7 pytest THIS_FILE."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.pooling.checkpoints import write
from tests.server.http.hostile import TEXTS, Bodies
from tests.server.process import SLOW, events_of, serve, strict_json, wait_until_idle

EXAMPLES, SEED = int(os.environ.get("FUZZ_EXAMPLES", 80)), int(os.environ.get("FUZZ_SEED", 1))
WITNESS = {
    "prompt": "The witness",
    "stream": True,
    "seed": 5,
    "max_tokens": 200,
    "ignore_eos": True,
    "top_p": 0.9,
    "logprobs": 2,
    "logits_processors": [{"name": "slow", "args": {"seconds": 0.002}}],
}
_SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 0}}, "required": ["n"]}
_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
_LARK = {"type": "grammar", "syntax": "lark", "definition": 'start: "a" /[0-9]+/ start?'}
# Parts that a route's example does not show, laid over it where the route has such fields.
OVERLAYS = [
    {},
    {"stream": True, "logprobs": 2, "logit_bias": {"5": 1}, "stop": ["ab"]},
    {"echo": True, "logprobs": 1, "prompt": [[5, 6], [7]]},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}},
    {"structured_outputs": {"regex": "[a-z]+"}, "logprobs": True},
    {"banned_text": ["a b", "é"]},
    {"token_healing": True, "prompt": "The wit", "banned_text": ["n"]},
    {"token_healing": True, "continue_final_message": True, "messages": [{"role": "assistant", "content": "The wit"}]},
    {"join": "text", "prompt": ["It is ", "It wa"], "continuations": ["s", "é"], "calibration": "batch"},
    {"join": "text", "calibration": {"prompt": ["N/A", "is "]}},
    {"logits_processors": [{"name": "dry", "args": {"multiplier": 1}}, {"name": "force_text", "args": {"text": "a"}}]},
    {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}],
        "tool_choice": "required",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
    },
    {
        "tools": [{"name": "f", "input_schema": _SCHEMA, "strict": True}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"n": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}]},
        ],
    },
    {
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f", "format": _LARK}]}],
        "tool_choice": {"type": "custom", "name": "f"},
        "input": [{"type": "custom_tool_call", "call_id": "1", "name": "f", "namespace": "n", "input": "a"}],
    },
]
OVERLAYS += [
    {"truncate_prompt_tokens": 9, "truncation_side": "left"},
    {"input": [[0, 5, 2]], "dimensions": 3, "encoding_format": "base64"},
    {
        "input": None,
        "messages": [{"role": "user", "content": "Hi"}],
        "add_generation_prompt": False,
        "prompt_name": None,
    },
    {"documents": [{"text": "[SEP]"}, "<|im_end|>"]},
]
SHORT = {"max_tokens": 3, "max_output_tokens": 3, "seed": 1}


def hear_witness(client):
    lines = client.post("/v1/completions", json=WITNESS).raise_for_status().iter_lines()
    parts = [event["choices"][0]["logprobs"] for event in events_of(lines)]
    return [entry for part in parts if part for entry in zip(part["tokens"], part["top_logprobs"], strict=True)]


def check(reply):
    assert reply.is_success or reply.is_client_error, reply.text
    kind = reply.headers["content-type"]
    if kind.startswith("text/event-stream"):
        for event in events_of(reply.text.split("\n")):
            assert (event.get("error") or {}).get("type") not in ("server_error", "api_error")
    elif reply.is_client_error:
        openai_only = set() if reply.url.path.startswith("/v1/messages") else {"param", "code"}
        assert strict_json(reply.content.decode())["error"].keys() == {"message", "type", *openai_only}
    elif reply.url.path != "/metrics":
        strict_json(reply.content.decode())


def laid_over(example, overlay):
    """A field that stood both in the body and in `sampling_params` would be refused."""
    if "sampling_params" in example:
        return example | {"sampling_params": example["sampling_params"] | overlay}
    return example | overlay


def bodies_for(operation, bodies):
    if "requestBody" not in operation:
        return st.just(b"")
    schema = bodies.resolve(operation["requestBody"]["content"]["application/json"]["schema"])
    fields = schema["properties"].keys()
    short = {name: value for name, value in SHORT.items() if name in fields}
    overlays = [overlay | short for overlay in OVERLAYS if overlay.keys() <= fields]
    return bodies.near([laid_over(example, overlay) for example in schema["examples"] for overlay in overlays], schema)


def fuzz(client, method, path, bodies, examples):
    """Returns the statuses that it got."""
    statuses = set()

    @seed(SEED)
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(TEXTS if "{" in path else st.just(""), bodies)
    def ask(name, body):
        segment = "x" + quote(name, safe="", errors="surrogatepass")
        reply = client.request(method, re.sub(r"{.*?}", segment, path), content=body)
        check(reply)
        statuses.add(reply.status_code)

    ask()
    return statuses


@pytest.mark.slow
def test_hostile_requests_get_only_2xx_and_4xx_in_strict_json_and_a_witness_keeps_its_bits(tmp_path, long_model):
    def watch():
        heard = []
        while not done.is_set():
            heard.append(hear_witness(client))
        return heard

    flags = ["--logits-processor", SLOW, "--max-model-len", 1024, "--max-logprob-entries", 100_000, "--max-n", 4]
    with serve(tmp_path, long_model, *flags) as server, server.client() as client, ThreadPoolExecutor() as pool:
        document, done, alone = client.get("/openapi.json").json(), threading.Event(), hear_witness(client)
        watching = pool.submit(watch)
        try:
            for path, operations in document["paths"].items():
                for method, operation in operations.items():
                    bodies = bodies_for(operation, Bodies(document))
                    statuses = fuzz(client, method, path, bodies, EXAMPLES if method == "post" else 10)
                    assert method != "post" or {200, 400} <= statuses, f"{path} gave only {statuses}."
        finally:
            done.set()
        assert len(alone) == WITNESS["max_tokens"]
        assert watching.result() and all(heard == alone for heard in watching.result())
        wait_until_idle(client)
        assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("task", ["embed", "classify"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_so_do_those_to_a_model_that_pools(tmp_path, family, task):
    model = write(tmp_path / "model", family, "ForSequenceClassification", num_labels=1)
    with serve(tmp_path, model, "--task", task) as server, server.client() as client:
        document, witness = client.get("/openapi.json").json(), {"text_1": "The", "text_2": "witness"}
        alone = client.post("/score", json=witness).json()["data"]
        for path, operations in document["paths"].items():
            if "Pooling" in operations.get("post", {}).get("tags", ()):
                assert fuzz(client, "post", path, bodies_for(operations["post"], Bodies(document)), EXAMPLES) >= {
                    200,
                    400,
                }
        assert client.post("/score", json=witness).json()["data"] == alone
        wait_until_idle(client)
        assert "Traceback" not in server.log
