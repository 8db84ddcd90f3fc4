from importlib.metadata import version

import pytest

from tests.server.http.guarded import KEY, OTHER_KEY, ROWS, ask
from tests.server.process import metric, samples_of, slow_stream, strict_json, wait_for, wait_until_idle
from trueodds.engine import EngineStats
from trueodds.server.http.metrics import Metrics

SECRET = "my private diagnosis"


def logged(keyed, request_id):
    def lines():
        return [line for line in map(strict_json, keyed.log.split("\n")[:-1]) if line.get("request_id") == request_id]

    return wait_for(lines, "the request's line")


def test_metrics_count_what_replies_report_under_vllms_names(client):
    def totals():
        wait_until_idle(client)
        return {name: metric(client, f"vllm:{name}", model_name="tiny") for name in expected}

    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 0,
        "num_preemptions_total": 0,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        **{f"request_{part}_time_seconds_count": 2 for part in ("queue", "prefill", "decode", "inference")},
        "request_time_per_output_token_seconds_count": 2,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "request_max_num_generation_tokens_sum": 10,
    }
    before = totals()
    body = {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True, "cache_salt": "metrics"}
    for _ in range(2):
        usage = client.post("/v1/completions", json=body).json()["usage"]
        expected["prefix_cache_hits_total"] += usage["prompt_tokens_details"]["cached_tokens"]
    assert expected["prefix_cache_hits_total"] > 0
    assert {name: total - before[name] for name, total in totals().items()} == expected
    assert all(s.labels["model_name"] == "tiny" for s in samples_of(client) if s.name.startswith("vllm:"))


def test_queue_prefill_and_decode_add_up_to_the_whole(client):
    def sums():
        wait_until_idle(client)
        names = [f"request_{part}_time" for part in ("queue", "prefill", "decode")] + ["e2e_request_latency"]
        return [metric(client, f"vllm:{name}_seconds_sum") for name in names]

    before = sums()
    client.post("/v1/completions", json=slow_stream(5, n=ROWS + 1))
    *parts, whole = (after - earlier for after, earlier in zip(sums(), before, strict=True))
    assert min(parts) > 0 and sum(parts) == pytest.approx(whole, rel=0.05)


def test_the_cache_s_settings_are_labels(client):
    blocks = str(int(metric(client, "trueodds:kv_blocks")))
    assert metric(client, "vllm:cache_config_info", block_size="16", num_gpu_blocks=blocks) == 1


@pytest.mark.parametrize(("held", "total", "usage"), [(0, 0, 0.25), (1, 10, 0.25), (9, 10, 0.9)])
def test_the_cache_s_usage_is_that_of_its_fuller_pool(held, total, usage):
    metrics = Metrics("tiny")
    metrics.router(lambda: EngineStats(blocks_held=2, blocks_total=8, slots_held=held, slots_total=total))
    values = {sample.name: sample.value for family in metrics.collect() for sample in family.samples}
    names = ("trueodds:slots_held", "trueodds:slots", "vllm:kv_cache_usage_perc")
    assert [values[name] for name in names] == [held, total, usage]


def test_a_client_that_leaves_is_counted_as_an_abort(client):
    before = metric(client, "vllm:request_success_total", finished_reason="abort")
    with client.stream("POST", "/v1/completions", json=slow_stream(4000)):
        pass
    wait_until_idle(client)
    assert metric(client, "vllm:request_success_total", finished_reason="abort") == before + 1


def test_version(client):
    assert client.get("/version").json()["version"] == version("trueodds")


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_gets_one_line_with_its_id_and_usage(keyed, stream):
    with keyed.client(OTHER_KEY) as client:
        reply = client.post("/v1/completions", json=slow_stream(3, prompt=[5, 6], stream=stream))
    [line] = logged(keyed, reply.headers["x-request-id"])
    expected = {"path": "/v1/completions", "status": 200, "prompt_tokens": 2, "completion_tokens": 3, "key": 2}
    assert {name: line.get(name) for name in expected} == expected


def test_prompts_and_keys_stay_out_of_the_log(keyed, client):
    client.post("/v1/completions", json={"prompt": SECRET, "max_tokens": 2, "stop": SECRET, "unheard_of": SECRET})
    client.post("/v1/chat/completions", json={"messages": [{"role": SECRET, "content": SECRET}]})
    client.post("/v1/completions", content=f'{{"prompt": "{SECRET}')
    client.get("/v1/models", params={"key": KEY}, headers={"authorization": f"Bearer {SECRET}"})
    logged(keyed, client.get("/health").headers["x-request-id"])
    assert [secret for secret in ("diagnosis", KEY, OTHER_KEY) if secret in keyed.log] == []


def test_a_callers_request_id_is_kept_unless_it_could_forge_a_line():
    assert ask(headers={"x-request-id": "trace-1"}).headers["x-request-id"] == "trace-1"
    assert ask(headers={"x-request-id": "a status=200"}).headers["x-request-id"].isalnum()
    assert ask(flags={"api_key": [KEY]}).headers["x-request-id"] != ask().headers["x-request-id"]


def test_a_path_stays_text_in_the_log(caplog):
    caplog.set_level("INFO", "trueodds")
    ask("/a%0Aforged%1B[31m")
    [line] = (record.getMessage() for record in caplog.records if record.name == "trueodds.requests")
    assert line.startswith("POST /a%0Aforged%1B%5B31m 200 ")
