"""/inference/v1/generate, and what trainers read before they use it."""

import math

import pytest
from packaging.version import Version

from tests.server.asking import choice
from tests.server.process import events_of, samples_of
from tests.server.training.asking import MASK_LIMIT, MAX_LORAS, change

PATH, PROMPT = "/inference/v1/generate", [5, 6, 7]
DRAW = {"max_tokens": 6, "seed": 2**63 - 1, "ignore_eos": True}


def generate(client, status=200, **params):
    return change(client, PATH, status, token_ids=PROMPT, sampling_params=DRAW | params)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_p": 0.7, "temperature": 0.6, "top_k": -1},
        {"top_k": 5, "repetition_penalty": 1.5},
        {"min_p": 0.2, "allowed_token_ids": list(range(3, 200, 2))},
        {"structured_outputs": {"regex": "[a-f]+"}, "ignore_eos": False, "min_tokens": 6, "return_sampling_mask": True},
    ],
    ids=lambda it: next(iter(it)),
)
def test_a_mask_holds_the_ids_that_had_odds_in_the_same_completion(filters, user):
    [own] = generate(user, logprobs=2, **filters)["choices"]
    asked = {name: value for name, value in (DRAW | filters).items() if name != "return_sampling_mask"}
    other = choice(user, prompt=PROMPT, logprobs=-1, return_token_ids=True, return_tokens_as_token_ids=True, **asked)
    assert own["token_ids"] == other["token_ids"] == [entry["token_id"] for entry in own["logprobs"]["content"]]
    for mask, entry, odds in zip(
        own["sampling_mask"], own["logprobs"]["content"], other["logprobs"]["top_logprobs"], strict=True
    ):
        assert mask == sorted(int(token.removeprefix("token_id:")) for token, value in odds.items() if value > -9999)
        assert math.fsum(math.exp(odds[f"token_id:{it}"]) for it in mask) == pytest.approx(1, abs=1e-5)
        for listed in (entry, *entry["top_logprobs"]):
            assert (listed["token"], listed["logprob"]) == (f"token_id:{listed['token_id']}", odds[listed["token"]])


def test_a_stream_folds_into_the_whole_reply(user):
    body = {
        "token_ids": PROMPT,
        "request_id": "mine",
        "sampling_params": DRAW | {"top_p": 0.5, "n": 2, "prompt_logprobs": 0},
    }
    whole = change(user, PATH, **body)
    chunks = list(events_of(user.post(PATH, json=body | {"stream": True}).text.split("\n")))
    assert {it["request_id"] for it in (whole, *chunks)} == {"mine"}
    assert whole["prompt_logprobs"] == chunks[0]["prompt_logprobs"] and len(whole["prompt_logprobs"]) == 3
    for own in whole["choices"]:
        parts = [it for chunk in chunks for it in chunk["choices"] if it["index"] == own["index"]]
        assert own["logprobs"] is None and own["finish_reason"] == parts[-1]["finish_reason"] == "length"
        for name in ("token_ids", "sampling_mask"):
            assert own[name] == [value for part in parts for value in part[name]] and len(own[name]) == 6


def test_masks_come_unasked_only_under_the_flag_and_a_filter(user, client):
    def mask(server, **params):
        return generate(server, **params)["choices"][0]["sampling_mask"]

    assert [mask(user), mask(user, top_k=3, return_sampling_mask=False), mask(client, top_k=3)] == [None] * 3
    assert mask(client, return_sampling_mask=True) == [list(range(268))] * 6


def test_masks_have_a_limit_and_errors_name_the_route_s_fields(user):
    error = generate(user, 400, return_sampling_mask=True, max_tokens=MASK_LIMIT // 268 + 1)["error"]
    assert "--max-sampling-mask-ids" in error["message"]
    for token_ids in ([], [10**6], "text"):
        assert change(user, PATH, 400, token_ids=token_ids)["error"]["param"] == "token_ids"


def test_what_trainers_read(user, client):
    ours, plain = (it.get("/server_info?config_format=json").json()["vllm_config"] for it in (user, client))
    wanted = {"dtype": "torch.float32", "logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    assert wanted.items() <= ours["model_config"].items() and ours["parallel_config"]["data_parallel_size"] == 1
    assert (ours["lora_config"], plain["lora_config"]) == ({"max_loras": MAX_LORAS, "max_lora_rank": 16}, None)
    level, own = (Version(it.get("/version").json()["version"]) for it in (user, client))
    assert level >= Version("0.28.0") and level.local == f"trueodds.{own}"
    [info] = [sample.labels for sample in samples_of(user) if sample.name == "vllm:cache_config_info"]
    assert int(info["kv_cache_size_tokens"]) == 16 * int(info["num_gpu_blocks"])
