"""The workloads. Prompts are fresh random ids, so no run finds another's cache; times include the prefill."""

import random
import time
from dataclasses import dataclass, field

from benchmarks.client import Client, Json, together
from benchmarks.limits import Machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def random_ids(count: int) -> list[int]:
    return [random.randrange(300, 40000) for _ in range(count)]


@dataclass(frozen=True)
class Generation:
    """Output tokens a second; or prompt tokens, where only one is generated."""

    streams: int
    prompt: int
    new: int
    fields: Json = field(default_factory=dict)
    first_stream_fields: Json = field(default_factory=dict)

    @property
    def units(self) -> int:
        return self.streams * (self.prompt if self.new == 1 else self.new)

    def limit(self, machine: Machine) -> float:
        return self.units / machine.generation_seconds(self.streams, self.prompt, self.new)

    def bodies(self) -> list[Json]:
        common = {"max_tokens": self.new, "ignore_eos": True, "temperature": 0, **self.fields}
        bodies = [{"prompt": random_ids(self.prompt), **common} for _ in range(self.streams)]
        bodies[0] |= self.first_stream_fields
        return bodies

    def rate(self, client: Client) -> float:
        start = time.perf_counter()
        replies = together(client.complete, self.bodies())
        seconds = time.perf_counter() - start
        if (made := sum(reply["usage"]["completion_tokens"] for reply in replies)) != self.streams * self.new:
            raise RuntimeError(f"The server made {made} tokens, not {self.streams * self.new}.")
        return self.units / seconds


@dataclass(frozen=True)
class Scoring:
    """Options a second, in lm-eval's shape: a request for each question, with a prompt for each option."""

    shots: int = 250
    questions: int = 4
    question: int = 35
    options: int = 4
    option: int = 4

    @property
    def units(self) -> int:
        return self.questions * self.options

    def limit(self, machine: Machine) -> float:
        asked = self.shots + self.question
        contexts = [
            *range(1, self.shots + 1),
            *[*range(self.shots + 1, asked + 1)] * self.questions,
            *[*range(asked + 1, asked + self.option + 1)] * self.units,
        ]
        return self.units / machine.step_seconds(len(contexts), len(contexts), sum(contexts))

    def rate(self, client: Client) -> float:
        start, shots = time.perf_counter(), random_ids(self.shots)
        for _ in range(self.questions):
            asked = shots + random_ids(self.question)
            prompts = [asked + random_ids(self.option) for _ in range(self.options)]
            reply = client.complete({"prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0})
            entries = [len(choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]]
            if entries != [len(prompts[0]) + 1] * self.options:
                raise RuntimeError(f"The server scored {entries} tokens.")
        return self.units / (time.perf_counter() - start)


@dataclass(frozen=True)
class Decoding:
    """Output tokens a second of one stream, from its first token to its last."""

    generation: Generation

    def limit(self, machine: Machine) -> float:
        context = self.generation.prompt + self.generation.new // 2
        return 1 / machine.step_seconds(1, 1, context, context, states=1)


Workload = Generation | Scoring | Decoding

SOLO = Generation(streams=1, prompt=32, new=128)
BATCH = Generation(streams=16, prompt=64, new=64)
PREFILL = Generation(streams=1, prompt=1024, new=1)
LOADED_FIELDS = {
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 50,
    "min_p": 0.02,
    "frequency_penalty": 0.3,
    "logit_bias": {str(token): -2 for token in range(1000, 1064)},
    "logprobs": 5,
}
RACE: dict[str, Workload] = {
    "solo": SOLO,
    "batch": BATCH,
    "loaded": Generation(streams=16, prompt=64, new=64, fields=LOADED_FIELDS),
    "prefill": PREFILL,
    "score": Scoring(),
    "deep": Decoding(Generation(streams=1, prompt=4000, new=65)),
}
LARGE_RACE = {title: RACE[title] for title in ("solo", "batch", "prefill")}
