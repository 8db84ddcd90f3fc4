"""`trueodds cluster` on a Ray cluster of two nodes. The last test stops it."""

import contextlib

import openai
import pytest

from tests.server.cluster.asking import HEAD, REPLICA, ROUTE, a_session_for_each_replica, replica_processes, replicas_of
from tests.server.http.guarded import KEY, OTHER_KEY, error_of
from tests.server.process import (
    COMMAND,
    FATAL,
    PATIENCE,
    SLOW,
    Server,
    events_of,
    metric,
    serve,
    slow_stream,
    wait_for,
    wait_until_idle,
)
from tests.tiny import write_checkpoint

SEEDED = {"prompt": "The same bits", "seed": 3, "max_tokens": 40, "ignore_eos": True, "top_p": 0.9, "logprobs": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), tokenizer=True, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, nodes, model):
    flags = [f"--ray-address={HEAD}", "--port=8000", "--replicas=2", "--threads=1", "--kv-cache-memory=16MiB"]
    flags += [f"--api-key={KEY}", f"--api-key={OTHER_KEY}", f"--logits-processor={SLOW}", f"--logits-processor={FATAL}"]
    with Server(tmp_path_factory.mktemp("cluster"), [COMMAND, "cluster", model, *flags]) as running:
        yield running


@pytest.fixture
def client(cluster):
    with cluster.client(KEY) as client:
        yield client


def test_each_node_has_a_replica_that_gives_the_bits_of_a_single_server(client, nodes, model, tmp_path):
    with serve(tmp_path, model) as single, single.client() as alone:
        [expected] = alone.post(ROUTE, json=SEEDED).json()["choices"]
    assert [len(replica_processes(node)) for node in nodes] == [1, 1]
    served_by = set()
    for headers in a_session_for_each_replica(client):
        whole, streamed = (client.post(ROUTE, json=SEEDED | {"stream": on}, headers=headers) for on in (False, True))
        assert whole.json()["choices"] == [expected]
        parts = [event["choices"][0]["logprobs"] for event in events_of(streamed.iter_lines())]
        assert [top for part in parts for top in part["top_logprobs"]] == expected["logprobs"]["top_logprobs"]
        served_by.add(whole.headers[REPLICA])
    assert served_by == replicas_of(client)


@pytest.mark.parametrize("form", [list, lambda ids: "".join(map("{:4}".format, ids))], ids=["ids", "text"])
def test_prompts_with_one_prefix_meet_on_one_replica_and_others_spread(client, form):
    served_by = set()
    for topic in range(10, 30):
        first, second = (
            client.post(ROUTE, json={"prompt": form([topic] * 300 + [ending]), "max_tokens": 1}) for ending in (5, 6)
        )
        assert first.headers[REPLICA] == second.headers[REPLICA]
        assert second.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 256
        served_by.add(first.headers[REPLICA])
    assert len(served_by) == 2


def test_a_client_that_leaves_frees_its_row(client):
    before = metric(client, "vllm:request_success_total", finished_reason="abort")
    with client.stream("POST", ROUTE, json=slow_stream(8000)) as stream:
        lines = stream.iter_lines()
        next(events_of(lines))
        assert metric(client, "vllm:num_requests_running") == 1
    wait_until_idle(client)
    assert metric(client, "vllm:request_success_total", finished_reason="abort") == before + 1


def test_the_guards_stand_before_the_cluster_too(cluster, client):
    with cluster.client() as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        assert stranger.get("/").status_code == 200
        error_of(stranger.get("/metrics"), 401)
        error_of(stranger.post(ROUTE, json=SEEDED), 401)
    error_of(client.post(ROUTE, content=b"[" * 100_000), 400)
    error_of(client.post(ROUTE, json={"prompt": [[{}]]}), 400)
    reply = client.post(ROUTE, json={"prompt": "my diagnosis"}, headers={"x-request-id": "trace-1"})
    assert reply.headers["x-request-id"] == "trace-1"
    wait_for(lambda: "request_id=trace-1" in cluster.log, "the request's line")
    assert KEY not in cluster.log and "diagnosis" not in cluster.log


def test_a_stored_response_is_known_to_every_replica_and_only_to_its_key(cluster, client):
    here, there = (
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, default_headers=headers, max_retries=0).responses
        for headers in a_session_for_each_replica(client)
    )
    first = here.create(input="Remember this.", max_output_tokens=2)
    second = there.create(input="And this?", previous_response_id=first.id, max_output_tokens=2)
    assert second.usage.input_tokens > first.usage.input_tokens + len("And this?")
    assert here.retrieve(second.id) == second
    with cluster.client(OTHER_KEY) as other:
        error_of(other.get(f"/v1/responses/{first.id}"), 404)
    there.delete(first.id)
    for responses in (here, there):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(first.id)


def test_a_killed_replica_fails_only_its_own_streams_and_comes_back(client, nodes):
    before = replicas_of(client)
    with contextlib.ExitStack() as stack:
        streams = [
            stack.enter_context(client.stream("POST", ROUTE, json=slow_stream(1000), headers=headers))
            for headers in a_session_for_each_replica(client)
        ]
        [victim] = replica_processes(nodes[1])
        victim.kill()
        for number in range(10):
            assert client.post(ROUTE, json=SEEDED, headers={"x-session-id": str(number)}).status_code == 200
        assert client.get("/health").status_code == 200
        ends = [list(events_of(stream.iter_lines()))[-1] for stream in streams]
    assert [end["error"]["code"] for end in ends if "error" in end] == ["replica_unavailable"]
    assert [end["choices"][0]["finish_reason"] for end in ends if "error" not in end] == ["length"]
    wait_for(lambda: len(replicas_of(client)) == 2, "a new replica")
    assert len(replicas_of(client) - before) == 1
    assert all(client.post(ROUTE, json=SEEDED, headers=each).is_success for each in a_session_for_each_replica(client))


def test_a_replica_whose_engine_died_is_replaced(client):
    dying = client.post(ROUTE, json=slow_stream(9, stream=False, logits_processors=[{"name": "fatal"}]))
    error_of(dying, 503)
    wait_for(lambda: len(replicas_of(client) - {dying.headers[REPLICA]}) == 2, "a new replica")


def test_sigterm_lets_a_stream_finish_and_exits_0(cluster, client, nodes):
    with client.stream("POST", ROUTE, json=slow_stream(300)) as stream:
        cluster.process.terminate()
        assert list(events_of(stream.iter_lines()))[-1]["choices"][0]["finish_reason"] == "length"
    assert cluster.process.wait(PATIENCE) == 0
    wait_for(lambda: not any(map(replica_processes, nodes)), "the replicas to end")
