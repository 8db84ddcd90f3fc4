"""One engine: the single server's application, called through a Ray handle instead of a socket."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, replace

import ray
from prometheus_client.core import Metric
from ray import serve
from starlette.types import Message, Scope

from trueodds.engine import EngineStopped
from trueodds.server.encoding import Json
from trueodds.server.errors import ApiError
from trueodds.server.flags import ClusterFlags
from trueodds.server.http.guards.body import BodyGuard
from trueodds.server.http.guards.keys import tenant_of
from trueodds.server.http.loading import load_app
from trueodds.server.http.metrics import Metrics
from trueodds.server.logs import configure_logging
from trueodds.server.pipeline.caller import Caller
from trueodds.server.pipeline.store import Stored


@dataclass(frozen=True)
class Relayed:
    """All that the application has sent since the last one, since each message between processes is slow."""

    messages: list[Message]
    state: Json  # The request's, for the ingress's log line.


class Replica:
    async def __init__(self, flags: ClusterFlags) -> None:  # type: ignore[misc]  # Ray awaits it.
        configure_logging(flags.log_format, flags.log_level)
        self._name: str = serve.get_replica_context().replica_id.unique_id
        self._metrics = Metrics(flags.model_name)
        app = load_app(replace(flags, cpu_memory=flags.cpu_memory or _memory_share(flags)), self._metrics)
        self._pipeline = app.state.pipeline
        self._trial_request: tuple[str, Json] = app.state.trial_request
        self._app = BodyGuard(app, self._pipeline.budget, flags.client_timeout)  # For this process's own memory.
        self._requests: set[asyncio.Task[None]] = set()
        self._running = contextlib.AsyncExitStack()  # Open until Ray ends the process.
        await self._running.enter_async_context(self._pipeline.running())

    async def check_health(self) -> None:
        """Ray replaces a replica when this raises."""
        if not self._pipeline.engine.alive:
            raise EngineStopped("The engine has died.")

    async def trial_request(self) -> tuple[str, Json]:
        return self._trial_request

    async def metrics(self) -> list[Metric]:
        """Labelled as vLLM labels its data-parallel engines."""
        families = self._metrics.collect()
        for family in families:
            family.samples = [one._replace(labels={**one.labels, "engine": self._name}) for one in family.samples]
        return families

    async def lend(self, tenant: str, response_ids: Iterable[str], *, forget: bool = False) -> dict[str, Stored]:
        """The named responses that this replica has stored, for another to read."""
        found = {}
        for response_id in response_ids:
            with contextlib.suppress(ApiError):
                found[response_id] = self._pipeline.responses.get(tenant, response_id)
                if forget:
                    self._pipeline.responses.delete(tenant, response_id)
        return found

    async def relay(self, scope: Scope, body: bytes, borrowed: dict[str, Stored]) -> AsyncIterator[Relayed]:
        """Runs one request that has passed the guards. To the application, a cancellation is the client's leaving."""
        tenant = tenant_of(scope)
        for response_id in borrowed.keys() - await self.lend(tenant, borrowed):
            self._pipeline.responses.put(tenant, response_id, borrowed[response_id])

        inbox: list[Message] = [{"type": "http.request", "body": body}]
        outbox: list[Message] = []
        changed, left = asyncio.Event(), asyncio.Event()

        async def receive() -> Message:
            if inbox:
                return inbox.pop()
            await left.wait()
            return {"type": "http.disconnect"}  # To all who ask: a stream is watched twice.

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.replied(message["status"])
                message["headers"] = [*message["headers"], (b"x-trueodds-replica", self._name.encode())]
            outbox.append(message)
            changed.set()

        request = asyncio.create_task(self._app(scope, receive, send))
        self._requests.add(request)
        request.add_done_callback(self._requests.discard)
        request.add_done_callback(lambda _: changed.set())
        try:
            while outbox or not request.done():
                await changed.wait()
                changed.clear()
                messages, outbox[:] = outbox[:], []
                caller = scope["state"].get("caller")
                yield Relayed(messages, {"caller": Caller(usage=caller.usage)} if caller else {})
            request.result()
        finally:
            left.set()


def _memory_share(flags: ClusterFlags) -> int | None:
    """The node's memory, divided among the replicas that Ray may place there. None if this one is alone.

    What is free would not do: a neighbour's KV pool takes its pages only as it fills.
    """
    here = ray.get_runtime_context().get_node_id()
    [node] = [node["Resources"] for node in ray.nodes() if node["NodeID"] == here]
    places = int(node["CPU"] // flags.threads) if flags.threads else 1
    replicas = min(places, flags.max_replicas or flags.replicas)
    return int(node["memory"]) // replicas if replicas > 1 else None
