"""The clients of `make soak`: honest ones, greedy ones, and ones that leave, stop reading or send nonsense."""

import http.client
import json
import random
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

from benchmarks import neighbours

Json = dict[str, Any]

PATIENCE = 300  # Seconds. A request may wait behind the whole crowd.
CLIENT_TIMEOUT = 10  # The server's. Stalls last up to twice as long, so that it drops some and others leave.
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_WORDS = ["river", "seven", "lantern", "why", "the", "naïve", "🦊", "because", "stone", "north", "42", "\n"]
_SYSTEM = {"role": "system", "content": "You answer briefly, and you never guess. " * 4}
_WITNESS = {"prompt": "The witness said", "seed": 5, "max_tokens": 24, "top_p": 0.9, "logprobs": 3}
_BAD_BODIES = [
    b'{"prompt": "Hi", "temperature": NaN}',
    b'{"prompt": "caf\xe9"}',
    b'{"prompt": "Hi", "max_tokens": 1',
    b'{"prompt": [99999999999999999999]}',
    b'{"prompt": "Hi", "n": 100000}',
    b'{"prompt": "Hi", "logit_bias": {"cat": 1}}',
    b'{"prompt": "Hi", "structured_outputs": {"regex": "("}}',
    b'{"prompt": "%b"}' % (b"too long " * 8_000),
    b'{"prompt": "%b"}' % (b"far too long " * 80_000),
    b"[" * 100_000,
]
_NEIGHBOURS: list[Callable[[], neighbours.Neighbour]] = [
    partial(neighbours.many_prompts, 64),
    neighbours.long_prompt,
    *(partial(neighbours.long_lists, field, 64) for field in ("stop_token_ids", "bad_words", "logit_bias")),
    partial(neighbours.large_bodies, 900_000),
    partial(neighbours.abandoned_texts, 2_000_000),
]


class Fault(Exception):
    """The server did what it must not."""


class Busy(Exception):
    """A 429, which is in order."""


class Visitor:
    def __init__(self, port: int, seed: int, closing_time: threading.Event, witness: Json | None = None) -> None:
        self._port = port
        self._random = random.Random(seed)
        self._closing_time = closing_time
        self._witness = witness

    def visit(self) -> str:
        """Makes one request, and returns its kind. Raises Fault or OSError."""
        habits: dict[Callable[[], None], int] = {
            self.read_a_stream: 6,
            self.read_a_whole_reply: 4,
            self.ask_for_json: 1,
            self.score: 1,
            self.compare_bits: 1,
            self.leave_a_stream: 2,
            self.leave_while_waiting: 1,
            self.leave_in_mid_body: 1,
            self.stop_reading: 1,
            self.send_nonsense: 2,
            self.be_a_bad_neighbour: 1,
        }
        [habit] = self._random.choices(list(habits), list(habits.values()))
        try:
            habit()
        except Busy:
            self._closing_time.wait(self._random.uniform(1, 5))
            return "get 429"
        return habit.__name__.replace("_", " ")

    def hear_witness(self) -> Json:
        return dict(self._whole(COMPLETIONS, _WITNESS)["choices"][0])

    def read_a_stream(self) -> None:
        with self._request(CHAT, self._chat(stream=True)) as link:
            events = _reply(link).read()
        if b'"error":' in events or not events.endswith(b"data: [DONE]\n\n"):
            raise Fault(f"A stream ended with {events[-200:]!r}.")

    def read_a_whole_reply(self) -> None:
        ids = [self._random.randrange(300, 40_000) for _ in range(self._random.randint(4, 48))]
        fields = {"n": self._random.randint(1, 2), "logprobs": 5, "top_k": 40, "repetition_penalty": 1.1}
        self._whole(COMPLETIONS, {"prompt": ids, "max_tokens": 32, "logit_bias": {str(ids[0]): 2}, **fields})

    def ask_for_json(self) -> None:
        schema = {"type": "object", "properties": {self._text(2): {"type": "integer"}}}
        answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        self._whole(CHAT, self._chat(response_format=answer))

    def score(self) -> None:
        self._whole(COMPLETIONS, {"prompt": self._text(16), "echo": True, "logprobs": 1, "max_tokens": 0})

    def compare_bits(self) -> None:
        if self.hear_witness() != self._witness:
            raise Fault("A seeded request gave other bits than it did alone.")

    def leave_a_stream(self) -> None:
        with self._request(CHAT, self._chat(stream=True, max_tokens=500, ignore_eos=True)) as link:
            _reply(link).read(self._random.randint(1, 2000))

    def leave_while_waiting(self) -> None:
        with self._request(CHAT, self._chat(max_tokens=500, ignore_eos=True)):
            self._closing_time.wait(self._random.uniform(0, 5))

    def leave_in_mid_body(self) -> None:
        with self._request(CHAT, b'{"messages": [', {"Content-Length": "999"}):
            self._closing_time.wait(self._random.uniform(0, 2 * CLIENT_TIMEOUT))

    def stop_reading(self) -> None:
        with self._request(CHAT, self._chat(stream=True, logprobs=200, ignore_eos=True)) as link:
            link.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            with suppress(ConnectionError):
                _reply(link).read(1000)
            self._closing_time.wait(self._random.uniform(0, 2 * CLIENT_TIMEOUT))

    def send_nonsense(self) -> None:
        oversized = self._random.random() < 0.1
        body, headers = (b"", {"Content-Length": str(2**40)}) if oversized else (self._random.choice(_BAD_BODIES), {})
        with self._request(COMPLETIONS, body, headers) as link:
            if "error" not in json.load(_reply(link, 413 if oversized else 400)):
                raise Fault(f"The refusal of {body[:60]!r} has no error.")

    def be_a_bad_neighbour(self) -> None:
        """It is no larger than the soak's queue and context, and it leaves before long."""
        path, bodies, _ = self._random.choice(_NEIGHBOURS)()
        with self._request(path, bodies[0]) as link:
            link.sock.settimeout(self._random.uniform(0, 2 * CLIENT_TIMEOUT))
            with suppress(TimeoutError):
                _reply(link).read()

    def _text(self, words: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=words))

    def _chat(self, **fields: Any) -> Json:
        messages = [_SYSTEM, {"role": "user", "content": self._text(8)}]
        priority = self._random.choice([0, 0, -1, 1])
        return {"messages": messages, "max_tokens": self._random.randint(8, 64), "priority": priority, **fields}

    def _whole(self, path: str, body: Json) -> Json:
        with self._request(path, body) as link:
            return dict(json.load(_reply(link)))

    @contextmanager
    def _request(
        self, path: str, body: Json | bytes, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPConnection]:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=PATIENCE)) as link:
            link.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
            yield link


def _reply(link: http.client.HTTPConnection, status: int = 200) -> http.client.HTTPResponse:
    reply = link.getresponse()
    if reply.status == 429:
        raise Busy
    if reply.status != status:
        raise Fault(f"HTTP {reply.status}: {reply.read(200)!r}")
    return reply
