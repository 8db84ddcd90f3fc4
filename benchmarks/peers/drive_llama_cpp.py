"""usage: drive_llama_cpp.py GGUF THREADS [--greedy]. Drives llama.cpp's batched decoding, with its default settings.

A dense model does the same work for any token, so it is fed random ones. A mixture's tokens choose its experts, so with
`--greedy` each stream is fed its own likeliest token.
"""

import functools
import json
import random
import sys
import time
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose
from numpy.typing import NDArray

BATCH = 4096


class Driver:
    def __init__(self, path: str, threads: int, greedy: bool) -> None:
        set_verbose(False)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(path.encode(), llama_cpp.llama_model_default_params())
        self._width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._threads, self._greedy, self._batch = threads, greedy, llama_cpp.llama_batch_init(BATCH, 0, 1)
        self._contexts = functools.cache(self._new_context)

    def generate(self, prompts: list[list[int]], new: int) -> list[list[float]]:
        length = len(prompts[0])
        context = self._empty_context(len(prompts), length + new)
        start, ends = time.perf_counter(), []
        for step in range(new):
            tokens = self._next_tokens(context, len(prompts)) if step else prompts
            self._decode(context, tokens, length + step - 1 if step else 0, all_logits=False)
            llama_cpp.llama_get_logits_ith(context, -1)
            ends.append(time.perf_counter() - start)
        return [ends] * len(prompts)

    def save_logits(self, ids: list[int], logits_file: str) -> None:
        context = self._empty_context(1, len(ids))
        self._decode(context, [ids], 0, all_logits=True)
        np.save(logits_file, self._logits(context, len(ids)))

    def _next_tokens(self, context: Any, streams: int) -> list[list[int]]:
        if self._greedy:
            return [[int(token)] for token in self._logits(context, streams).argmax(1)]
        return [[random.randrange(300, 40000)] for _ in range(streams)]

    def _logits(self, context: Any, rows: int) -> NDArray[np.float32]:
        """A row for each token of the last batch that asked for them, in its order."""
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (rows, self._width))

    def _empty_context(self, streams: int, length: int) -> Any:
        context = self._contexts(streams, length + -length % 256)
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        return context

    def _new_context(self, streams: int, length: int) -> Any:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = streams * length, streams, BATCH
        settings.n_threads = settings.n_threads_batch = self._threads
        return llama_cpp.llama_init_from_model(self._model, settings)

    def _decode(self, context: Any, tokens: list[list[int]], first: int, all_logits: bool) -> None:
        batch, length = self._batch, len(tokens[0])
        batch.n_tokens = len(tokens) * length
        for at in range(batch.n_tokens):
            stream, index = divmod(at, length)
            batch.token[at], batch.pos[at] = tokens[stream][index], first + index
            batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = 1, stream, all_logits or index == length - 1
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")


if __name__ == "__main__":
    driver = Driver(sys.argv[1], int(sys.argv[2]), "--greedy" in sys.argv[3:])
    for request in map(json.loads, sys.stdin):
        print(json.dumps(getattr(driver, request.pop("method"))(**request)), flush=True)
