"""1,000 texts of mixed length over HTTP, beside sentence-transformers in this process. Both compute in fp32."""

import base64
import random
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import contenders
from benchmarks.client import Client, Json
from benchmarks.pairs import Ratio, in_turns
from benchmarks.report import figure, medians, table

EMBEDDERS = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = 1000
QUERY = "How does a class find an attribute that it does not define?"
_LONGEST = 170  # Words. No text is then cut.
_BATCH_SIZES = 32, 16, 8  # The first is its default.
_TOLERANCE = 1e-4

Run = Callable[[list[str]], NDArray[Any]]


def texts() -> list[str]:
    """From Python's language reference. Their lengths are log-normal, around 40 words."""
    words, source = [word for word in " ".join(topics.values()).split() if word.isalpha()], random.Random(0)
    lengths = [min(_LONGEST, max(3, round(source.lognormvariate(3.7, 0.9)))) for _ in range(TEXTS)]
    starts = [source.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) + "." for start, length in zip(starts, lengths, strict=True)]


def embeddings(rounds: int) -> str:
    rows = [_race(model, rounds) for model in (*EMBEDDERS, RERANKER)]
    head = ["Model", "Tokens", "trueodds, texts/s", "sentence-transformers", "Ratio"]
    return f"{table([*head, 'To its best batch size', 'Worst difference'], rows)}\n\n{medians(rounds)}"


def _race(model: str, rounds: int) -> list[str]:
    given, peer, usage = texts(), _peer(model), Json()
    results: dict[str, NDArray[Any]] = {}

    def rate(name: str, run: Run) -> float:
        run(given[:32])
        start = time.perf_counter()
        results[name] = run(given)
        return TEXTS / (time.perf_counter() - start)

    with contenders.trueodds(model=model) as server:

        def ours() -> float:
            with contenders.turn(server):
                return rate("ours", partial(_rerank if model == RERANKER else _embed, server.client, usage))

        theirs = {str(size): partial(rate, str(size), partial(peer, size)) for size in _BATCH_SIZES}
        rates = in_turns({"ours": ours, **theirs}, rounds)
    own, default = rates.pop("ours"), str(_BATCH_SIZES[0])
    if not (worst := float(np.abs(results["ours"] - results[default]).max())) <= _TOLERANCE:
        raise RuntimeError(f"The two differ by {worst} on {model}.")
    best = max(rates, key=lambda size: median(rates[size]))
    speeds = figure(usage["prompt_tokens"]), figure(median(own)), figure(median(rates[default]))
    ratios = Ratio.of(own, rates[default]).as_factor(), f"{Ratio.of(own, rates[best]).as_factor()} ({best})"
    return [model.partition("/")[2], *speeds, *ratios, f"{worst:.0e}"]


def _peer(model: str) -> Callable[[int, list[str]], NDArray[Any]]:
    from sentence_transformers import CrossEncoder, SentenceTransformer  # Takes seconds, which other sections spare.

    if model == RERANKER:
        reranker = CrossEncoder(model, device="cpu")
        return lambda size, given: np.asarray(reranker.predict([(QUERY, text) for text in given], batch_size=size))
    embedder = SentenceTransformer(model, device="cpu")
    return lambda size, given: np.asarray(embedder.encode(given, batch_size=size))


def _embed(client: Client, usage: Json, given: list[str]) -> NDArray[Any]:
    reply = client.post("/v1/embeddings", {"input": given, "encoding_format": "base64"})
    usage |= reply["usage"]
    return np.stack([np.frombuffer(base64.b64decode(entry["embedding"]), "<f4") for entry in reply["data"]])


def _rerank(client: Client, usage: Json, given: list[str]) -> NDArray[Any]:
    reply = client.post("/v1/rerank", {"query": QUERY, "documents": given})
    usage |= reply["usage"]
    return np.array([entry["relevance_score"] for entry in sorted(reply["results"], key=lambda it: it["index"])])
