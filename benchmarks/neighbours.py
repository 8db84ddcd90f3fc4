"""Requests that would starve or swamp the others, if the server let them."""

import json
import random
from typing import NamedTuple

from benchmarks.client import Json
from benchmarks.workloads import random_ids

COMPLETIONS, TOKENIZE = "/v1/completions", "/tokenize"
_WORDS = ["river", "seven", "lantern", "why", "the", "because", "stone", "north", "42", "and", "so"]


class Neighbour(NamedTuple):
    path: str
    bodies: list[bytes]  # Each has a connection of its own.
    hangs_up: bool = False  # Soon after it has sent them.


def many_prompts(count: int = 2048, length: int = 16) -> Neighbour:
    prompts = [random_ids(length) for _ in range(count)]
    return Neighbour(COMPLETIONS, [encoded({"prompt": prompts, "max_tokens": 16, "ignore_eos": True})])


def long_prompt(length: int = 3000) -> Neighbour:
    return Neighbour(COMPLETIONS, [encoded({"prompt": random_ids(length), "max_tokens": 1})])


def long_lists(field: str, count: int = 2048, tokens: int = 8) -> Neighbour:
    """About 230 KB, nearly all of it in `field`."""
    lists = {
        "stop_token_ids": list(range(10_000, 46_000)),
        "bad_words": [f"{number} {words(10)}" for number in range(4096)],
        "logit_bias": {str(token): -1 for token in range(10_000, 29_000)},
    }
    prompts = [random_ids(1) for _ in range(count)]
    return Neighbour(
        COMPLETIONS, [encoded({"prompt": prompts, "max_tokens": tokens, "min_tokens": tokens, field: lists[field]})]
    )


def large_bodies(size: int = 28_000_000) -> Neighbour:
    """Four batches of long prompts, as token ids."""
    prompt = encoded(random_ids(2500))
    body = b'{"max_tokens":1,"prompt":[%b]}' % b",".join(
        b"[%d,%b" % (at, prompt[1:]) for at in range(size // len(prompt))
    )
    return Neighbour(COMPLETIONS, [body] * 4)


def abandoned_texts(size: int = 28_000_000) -> Neighbour:
    return Neighbour(TOKENIZE, [encoded({"prompt": words(1000) * (size // len(words(1000)))})] * 8, hangs_up=True)


def words(count: int) -> str:
    return " ".join(random.choices(_WORDS, k=count))


def encoded(value: Json | list[int]) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
