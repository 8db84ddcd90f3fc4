"""What a short chat sees beside a demanding neighbour."""

import http.client
import random
import select
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from statistics import median

import numpy as np

from benchmarks import contenders, neighbours
from benchmarks.client import Json
from benchmarks.contenders import Server
from benchmarks.neighbours import Neighbour
from benchmarks.race import processor
from benchmarks.report import figure, table
from benchmarks.workloads import BATCH

NEIGHBOURS: dict[str, Callable[[], Neighbour]] = {
    "nothing": lambda: Neighbour("", []),
    "2,048 prompts in one request": neighbours.many_prompts,
    "a prompt of 3,000 tokens": neighbours.long_prompt,
    **{
        f"2,048 prompts, and 230 KB of `{field}`": partial(neighbours.long_lists, field)
        for field in ("stop_token_ids", "bad_words", "logit_bias")
    },
    "four bodies of 28 MB": neighbours.large_bodies,
    "eight `/tokenize` of 28 MB, that hang up": neighbours.abandoned_texts,
}
_CHAT_TOKENS = 32
_SECONDS_BEFORE_HANGING_UP = 1.5
# The first chat is streaming when the neighbour arrives. Each other comes after a pause of up to this, in which the
# neighbour has the server to itself.
_PAUSE_SECONDS = 1.0
_VISIT_SECONDS = 15  # Unless the neighbour has its answers sooner.


def measure(rounds: int) -> str:
    rows, crowd = [], []
    for name, make in NEIGHBOURS.items():
        with contenders.trueodds("--no-speculation") as server, contenders.turn(server):
            own = [gap for times in server.arrivals(BATCH) for gap in np.diff(times)]
            step = median(own)
            crowd += own
            chats = []
            for _ in range(rounds):
                with _visiting(server, make()) as is_over:
                    chats.append(_chat(server))
                    time.sleep(random.uniform(0.2, _PAUSE_SECONDS))
                    while not is_over():
                        chats.append(_chat(server))
                        time.sleep(random.uniform(0.2, _PAUSE_SECONDS))
        firsts, gaps = [times[0] for times in chats], np.concatenate([np.diff(times) for times in chats])
        p50, p99 = np.percentile(gaps, [50, 99])
        times = (figure(1e3 * seconds) for seconds in (median(firsts), max(firsts), p50, p99, step))
        rows.append([name, str(len(chats)), *times, f"{p99 / step:.1f}×"])
    head = ["Beside", "Chats", "First token, ms", "Its worst", "p50, ms", "p99, ms", "16-stream step, ms", "p99 ÷ step"]
    p99, longest = (figure(1e3 * seconds) for seconds in np.percentile(crowd, [99, 100]))
    together = f"Where 16 streams start together, their p99 is {p99} ms and their longest gap {longest} ms."
    return f"{processor()}\n\n{table(head, rows)}\n\n{together}"


def _chat(server: Server) -> list[float]:
    body: Json = {"messages": [{"role": "user", "content": neighbours.words(8)}], "max_tokens": _CHAT_TOKENS}
    body |= {"ignore_eos": True, "temperature": 0, "cache_salt": str(random.random())}  # So none of it is cached.
    return server.client.arrivals(body)[1:]  # The first chunk is the role's.


@contextmanager
def _visiting(server: Server, neighbour: Neighbour) -> Iterator[Callable[[], bool]]:
    """It arrives a moment after this is entered, and leaves at the end. Only a full queue may have refused it."""

    def send(link: http.client.HTTPConnection, body: bytes) -> None:
        time.sleep(0.1)
        link.request("POST", neighbour.path, body)
        if neighbour.hangs_up:
            time.sleep(_SECONDS_BEFORE_HANGING_UP)
            link.close()

    def answered() -> list[http.client.HTTPConnection]:
        readable, _, _ = select.select([link.sock for link in links if link.sock], [], [], 0)
        return [link for link in links if link.sock in readable]

    def is_over() -> bool:
        return time.monotonic() > end or (not neighbour.hangs_up and len(answered()) == len(links))

    end = time.monotonic() + (_VISIT_SECONDS / 3 if neighbour.hangs_up else _VISIT_SECONDS)
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        connect = partial(http.client.HTTPConnection, "127.0.0.1", server.client.port)
        links = [stack.enter_context(closing(connect())) for _ in neighbour.bodies]
        sending = pool.map(send, links, neighbour.bodies)
        yield is_over
        list(sending)
        for reply in (link.getresponse() for link in answered()):
            if reply.status not in (200, 429):
                raise RuntimeError(f"The neighbour got HTTP {reply.status}: {reply.read(300)!r}")
