"""The memory that open requests hold together."""

import asyncio
import gc
import json
from contextlib import asynccontextmanager

import httpx
import pytest

from tests.server.http.guarded import KEY, OTHER_KEY, error_of
from tests.server.process import events_of
from trueodds.engine import Engine, EngineConfig
from trueodds.server.config import Limits
from trueodds.server.errors import ApiError
from trueodds.server.flags import ServeFlags
from trueodds.server.http.app import create_app
from trueodds.server.http.guards.stack import GuardedApp
from trueodds.server.pipeline.budget import Budget, Hold
from trueodds.server.pipeline.choices import Choices
from trueodds.server.pipeline.pipeline import Pipeline
from trueodds.server.pipeline.processors import ProcessorRegistry
from trueodds.server.text import encoder
from trueodds.server.wire.base import WireModel

MIB = 2**20
ROUTE = "/v1/completions"


def status_of(hold, size):
    try:
        hold.take(size)
    except ApiError as refusal:
        assert (refusal.headers == {"Retry-After": "1"}) == (refusal.status == 429)
        return refusal.status
    return 200


def test_large_requests_leave_room_for_small_ones():
    budget = Budget(Limits(max_request_memory=1000))
    statuses = [status_of(Hold(budget), size) for size in (801, 250, 250, 250, 250, 100, 100, 100, 10)]
    assert statuses == [413, 200, 200, 200, 429, 200, 200, 429, 200]
    assert budget.held.total() == 960


def test_a_request_that_has_begun_is_not_ended_for_later_ones_while_there_is_room():
    budget = Budget(Limits(max_request_memory=6400))
    running = Hold(budget)
    running.take(2300)
    running.begun = True
    assert [status_of(Hold(budget), 1000) for _ in range(4)] == [200, 200, 200, 429]
    assert [status_of(running, size) for size in (1000, 1)] == [200, 429]


@pytest.mark.parametrize("limit", [{"max_memory_per_key": 250}, {"max_requests_per_key": 2}])
def test_a_key_s_limit_is_its_own(limit):
    budget = Budget(Limits(max_request_memory=1000, **limit))
    first = Hold(budget, "a")
    assert [status_of(hold, 50) for hold in (first, first)] == [200, 200]
    assert [status_of(Hold(budget, tenant), 100) for tenant in "aab"] == [200, 429, 200]
    assert status_of(Hold(budget, "a"), 0) == 200  # As for /health and /metrics.
    first.close()
    assert (status_of(Hold(budget, "a"), 100), status_of(first, 100), budget.held["a"]) == (200, 200, 200)


@pytest.fixture(scope="module")
def engine(long_model):
    return Engine(EngineConfig(long_model, device="cpu", threads=1, kv_cache_memory=2**24))


@asynccontextmanager
async def serving(engine, **settings):
    flags = ServeFlags(model="tiny", api_key=[KEY, OTHER_KEY], **settings)
    pipeline = Pipeline(engine, flags.server_config(), ProcessorRegistry())
    app = GuardedApp(create_app(pipeline), flags, lambda status: None, pipeline.budget)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test", headers={"x-api-key": KEY})
    async with pipeline.running(), client:
        yield client, app, pipeline.budget
    assert pipeline.budget.held.total() == pipeline.budget.requests.total() == 0


def test_a_body_is_refused_before_it_is_read_and_taken_once_there_is_room(engine):
    async def unread():
        raise AssertionError("The body was read.")
        yield b""

    async def main():
        async with serving(engine, max_request_memory=MIB) as (client, _, budget):
            body = json.dumps({"prompt": "word " * 2000})
            with budget.hold("another") as hold:
                hold.take(800_000)
                reply = await client.post("/tokenize", content=unread(), headers={"content-length": str(len(body))})
                assert "--max-request-memory" in error_of(reply, 429)["message"] and reply.headers["retry-after"]
                assert (await client.post("/tokenize", json={"prompt": "Hi"})).status_code == 200
            assert (await client.post("/tokenize", content=body)).status_code == 200

    asyncio.run(main())


def test_neither_a_stalled_upload_nor_a_generous_max_tokens_holds_much(engine):
    async def main():
        async with serving(engine, max_request_memory=16 * MIB) as (client, _, budget):
            stalled = asyncio.Event()

            async def stalling():
                yield b"{"
                stalled.set()
                await asyncio.Event().wait()

            upload = asyncio.create_task(client.post(ROUTE, content=stalling(), headers={"content-length": "500000"}))
            await stalled.wait()
            assert 0 < budget.held.total() < 100
            upload.cancel()
            brief = {"prompt": [5], "max_tokens": 4000, "logprobs": 0, "allowed_token_ids": [9], "stop_token_ids": [9]}
            replies = await asyncio.gather(*(client.post(ROUTE, json=brief) for _ in range(40)))
            assert {reply.status_code for reply in replies} == {200}

    asyncio.run(main())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a" * 40_000}),
        (ROUTE, {"prompt": ["a"] * 1500}),
        (ROUTE, {"prompt": [[5]] * 2, "n": 128}),
        (ROUTE, {"prompt": [5] * 500, "prompt_logprobs": 200}),
        (ROUTE, {"prompt": [5], "n": 8, "max_tokens": 400, "ignore_eos": True}),
        (ROUTE, {"prompt": [5], "max_tokens": 400, "ignore_eos": True, "logprobs": 200}),
        ("/v1/logprobs", {"prompt": [5], "continuations": [[6] * 100] * 8, "top_logprobs": 200}),
        (ROUTE, {"prompt": [5], "n": 32, "max_tokens": 1, "structured_outputs": {"choice": ["a" * 4000]}}),
    ],
    ids=["body", "items", "choices", "scores", "tokens", "logprobs", "labels", "grammar"],
)
def test_what_could_never_fit_is_told_so_and_not_to_try_again(engine, path, body):
    async def main():
        async with serving(engine, max_memory_per_key=MIB) as (client, _, _):
            assert "--max-memory-per-key" in error_of(await client.post(path, json=body), 413)["message"]
        async with serving(engine) as (client, _, _):
            assert (await client.post(path, json=body)).status_code == 200

    asyncio.run(main())


async def call(app, path, body, *, leaves, reads):
    """A request over plain ASGI. Its client leaves once `leaves` is set, and reads once `reads` is."""
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    inbox, received = [{"type": "http.request", "body": json.dumps(body).encode()}], bytearray()

    async def receive():
        return inbox.pop() if inbox else await leaves.wait() and {"type": "http.disconnect"}

    async def send(message):
        await reads.wait()
        received.extend(message.get("body", b""))

    await app(scope | {"headers": [(b"x-api-key", KEY.encode())]}, receive, send)
    return received.decode()


def test_a_stream_holds_only_what_is_unread(engine):
    body = {"prompt": [5], "max_tokens": 2200, "ignore_eos": True, "stream": True}

    async def main():
        async with serving(engine, max_request_memory=MIB) as (client, app, budget):
            assert "error" not in (await client.post(ROUTE, json=body)).text
            reads = asyncio.Event()
            stalled = asyncio.create_task(call(app, ROUTE, body, leaves=asyncio.Event(), reads=reads))
            while budget.held.total() < MIB // 2 or engine.busy:
                await asyncio.sleep(0.01)
            reads.set()
            *_, last = events_of((await stalled).splitlines())
            assert "--max-request-memory" in last["error"]["message"]

    asyncio.run(main())


def test_tokenizing_stops_when_the_client_leaves(engine, monkeypatch):
    parts, whole = [], encoder._encode_whole
    monkeypatch.setattr(encoder, "_encode_whole", lambda backend, text: parts.append(len(text)) or whole(backend, text))

    async def main():
        async with serving(engine) as (_, app, _):
            leaves, reads, body = asyncio.Event(), asyncio.Event(), {"prompt": "some words " * 2_000_000}
            reads.set()
            calls = asyncio.gather(*(call(app, "/tokenize", body, leaves=leaves, reads=reads) for _ in range(2)))
            while sum(parts) < encoder.PART_LENGTH:
                await asyncio.sleep(0.001)
            leaves.set()
            await calls
            assert sum(parts) < len(body["prompt"])

    asyncio.run(main())


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (ROUTE, {"prompt": "a" * 5000 + " b", "max_tokens": 2, "echo": True}, 400),
        (ROUTE, {"prompt": [5] * 3000 + [10**6]}, 400),
        (ROUTE, {"prompt": [5] * 3000, "max_tokens": 2}, 200),
        (ROUTE, {"prompt": [5], "max_tokens": 2, "stream": True}, 200),
        (ROUTE, {"prompt": [5], "n": 8, "max_tokens": 400, "ignore_eos": True}, 413),
        ("/v1/responses", {"input": "a" * 9000}, 400),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16}, 200),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "stream": True}, 200),
    ],
)
def test_a_request_s_memory_is_freed_with_its_hold_and_not_by_a_later_collection(engine, path, body, status):
    def alive():
        return sum(issubclass(type(each), WireModel | Choices) for each in gc.get_objects())

    async def main():
        async with serving(engine, max_request_memory=MIB) as (client, _, _):
            gc.collect()
            before = alive()
            assert (await client.post(path, json=body)).status_code == status
            await asyncio.sleep(0.05)
            assert alive() == before

    gc.disable()
    try:
        asyncio.run(main())
    finally:
        gc.enable()
