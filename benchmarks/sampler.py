"""The CPU sampler alone: what logprobs, the filters and a processor cost. Run as `python -m benchmarks.sampler`."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.report import table
from trueodds.ops.cpu.workers import Workers
from trueodds.ops.state import StateTable
from trueodds.sampling.cpu.sampler import CpuSampler
from trueodds.sampling.noise import stream_key
from trueodds.sampling.params import SamplingParams
from trueodds.sampling.processors.chain import ProcessorChain
from trueodds.sampling.processors.shaping import Temperature
from trueodds.sampling.protocol import Draws
from trueodds.sampling.table import SamplingTable

BATCH, VOCAB_SIZE, ROUNDS = 16, 49_152, 200
PROMPT = list(range(64))
PLAIN = SamplingParams()
LOADED = SamplingParams(
    temperature=0.8,
    top_p=0.9,
    top_k=50,
    min_p=0.02,
    frequency_penalty=0.3,
    logit_bias=dict.fromkeys(range(1000, 1064), -2),
    logprobs=5,
)
WIDEST = "`logprobs: 20`"
BATCHES = {
    "no logprobs": [PLAIN] * BATCH,
    **{f"`logprobs: {count}`": [replace(PLAIN, logprobs=count)] * BATCH for count in (0, 5, 20)},
    "`temperature: 0`": [replace(PLAIN, temperature=0)] * BATCH,
    "`top_p: 0.95`": [replace(PLAIN, top_p=0.95)] * BATCH,
    "the fields of `loaded`": [LOADED] * BATCH,
    "a processor on one row": [replace(PLAIN, logits_processors=[Temperature])] + [PLAIN] * (BATCH - 1),
}


def sampler_costs() -> str:
    """A sampler that always computed 20 alternatives would pay for WIDEST whatever a batch asked for."""
    steps = measure()
    rows = [
        [name, f"{milliseconds:.3f}", f"{steps[WIDEST] / milliseconds:.2f}×" if "logprobs" in name else ""]
        for name, milliseconds in steps.items()
    ]
    return table([f"{BATCH} rows of {VOCAB_SIZE:,} logits with", "ms a step", "Gain over 20 alternatives"], rows)


def measure(threads: int = 2, rounds: int = ROUNDS) -> dict[str, float]:
    """The median milliseconds of a step, for each of BATCHES. They take turns, so that a drift favours none."""
    workers, logits = Workers(threads), zipf_logits()
    steps = {name: make_step(batch, logits, workers) for name, batch in BATCHES.items()}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for position in range(len(PROMPT), len(PROMPT) + rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step(position)
            seconds[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(own) for name, own in seconds.items()}


def zipf_logits() -> torch.Tensor:
    """[BATCH, VOCAB_SIZE]: a few likely tokens and a long tail, as in language, at random ids."""
    falling = np.tile(-1.5 * np.log(np.arange(1, VOCAB_SIZE + 1, dtype=np.float32)), (BATCH, 1))
    return torch.from_numpy(np.random.default_rng(0).permuted(falling, axis=1))


def make_step(batch: Sequence[SamplingParams], logits: torch.Tensor, workers: Workers) -> Callable[[int], object]:
    """A function that draws every row's token at a position, Python's share included."""
    sampling = SamplingTable(StateTable(len(batch), torch.device("cpu")), VOCAB_SIZE)
    sampler, rows = CpuSampler(sampling, workers), np.arange(len(batch), dtype=np.int32)
    chains = {}
    for row, params in enumerate(batch):
        sampling.admit(row, params, stream_key(0, row), PROMPT, [])
        if params.logits_processors:
            chains[row] = ProcessorChain(params.logits_processors, tokenizer=None, seed=0, choice=row)

    def step(position: int) -> object:
        hooks = {row: partial(chain.run, tuple(PROMPT)) for row, chain in chains.items()}
        return sampler.sample(logits, Draws(rows, rows, np.full_like(rows, position), hooks=hooks))()

    return step


if __name__ == "__main__":
    print(sampler_costs())
