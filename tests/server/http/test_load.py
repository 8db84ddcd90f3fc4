from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.http.guarded import OTHER_KEY, ROWS, WAITING, error_of
from tests.server.process import events_of, metric, slow_stream, wait_for, wait_until_idle

ROUTE = "/v1/completions"


def test_a_full_queue_gives_429_and_stays_healthy(client):
    with client.stream("POST", ROUTE, json=slow_stream(4000, n=ROWS + WAITING)):
        for stream in (False, True):
            reply = client.post(ROUTE, json={"prompt": "Hi", "stream": stream})
            assert "--max-waiting-sequences" in error_of(reply, 429)["message"]
            assert int(reply.headers["retry-after"]) >= 1
        wait_for(lambda: metric(client, "vllm:num_requests_running") == ROWS, "the rows to fill")
        assert metric(client, "vllm:num_requests_waiting") == WAITING
        assert 0 < metric(client, "vllm:kv_cache_usage_perc") <= 1
        assert client.get("/health").status_code == 200
    wait_until_idle(client)
    assert client.post(ROUTE, json={"prompt": "Hi"}).status_code == 200


def test_a_key_that_fills_the_queue_and_the_rows_keeps_no_other_key_out(keyed, client):
    with client.stream("POST", ROUTE, json=slow_stream(4000, n=ROWS + WAITING)), keyed.client(OTHER_KEY) as other:
        wait_for(lambda: metric(client, "vllm:num_requests_running") == ROWS, "the rows to fill")
        assert other.post(ROUTE, json={"prompt": "Hi", "n": ROWS // 2}).status_code == 200
        error_of(other.post(ROUTE, json={"prompt": "Hi", "n": ROWS}), 429)
    wait_until_idle(client)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (ROUTE, {"prompt": "Hi"}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}),
        ("/v1/logprobs", {"prompt": "Hi", "continuations": [" there"]}),
        ("/v1/decisions", {"input": "Hi", "questions": [{"type": "predicate", "instructions": "Polite?"}]}),
    ],
)
def test_a_higher_priority_takes_a_row_from_a_lower_one(client, path, body):
    with ExitStack() as streams:
        for _ in range(ROWS):
            streams.enter_context(client.stream("POST", ROUTE, json=slow_stream(4000)))
        wait_for(lambda: metric(client, "vllm:num_requests_running") == ROWS, "the rows to fill")
        ended = metric(client, "vllm:request_generation_tokens_sum")
        reply = client.post(path, json=body | {"priority": -1})
        assert (reply.status_code, reply.headers.get("x-trueodds-ignored-fields")) == (200, None), reply.text
        assert metric(client, "vllm:request_generation_tokens_sum") - ended < 4000
    wait_until_idle(client)


def test_a_client_that_stops_reading_holds_a_bounded_backlog_and_delays_nobody(client):
    flood = {"prompt": "Hi", "stream": True, "n": 4, "max_tokens": 4000, "ignore_eos": True, "logprobs": 200}
    before = metric(client, "vllm:generation_tokens_total")
    with client.stream("POST", ROUTE, json=flood) as stalled:
        assert client.post(ROUTE, json={"prompt": "Hi"}).status_code == 200
        wait_until_idle(client)
        assert metric(client, "vllm:generation_tokens_total") - before < 4 * 4000
        *_, last = (line for line in stalled.iter_lines() if line.startswith("data: {"))
    assert "--max-unread-tokens" in next(events_of([last]))["error"]["message"]


def test_a_cold_prompt_is_served_among_running_streams_which_go_on(client):
    with client.stream("POST", ROUTE, json=slow_stream(4000, n=2)) as running:
        cold = {"prompt": [3 + at % 251 for at in range(2000)], "max_tokens": 1, "cache_salt": "cold"}
        assert client.post(ROUTE, json=cold).json()["usage"]["prompt_tokens"] == 2000
        assert metric(client, "vllm:num_requests_running") == 2
        assert "error" not in next(events_of(running.iter_lines()))
    wait_until_idle(client)


def test_health_answers_while_a_large_text_is_tokenized(client):
    with ThreadPoolExecutor() as pool:
        large = pool.submit(client.post, "/tokenize", json={"prompt": "some words " * 100_000})
        answered = 0
        while not large.done():
            answered += client.get("/health").is_success
    assert large.result().json()["count"] > 500_000
    # A blocked loop would answer only those that came before and after.
    assert answered > 10
