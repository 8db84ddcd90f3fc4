"""`make bench`: prints each section, and writes it into docs/performance.md."""

import argparse
from argparse import Namespace
from collections.abc import Callable

from benchmarks import busy_device, host_step, hybrid, large_model, mixed_load, report, scoring_memory, training
from benchmarks.banned_text import banned_text
from benchmarks.classification import classification
from benchmarks.costs import costs
from benchmarks.embeddings import embeddings
from benchmarks.gguf_race import gguf_race
from benchmarks.growth import growth
from benchmarks.race import large_race, mixture_race, race
from benchmarks.sampler import sampler_costs
from benchmarks.speculation import speculation


def _race(options: Namespace) -> str:
    urls = dict(pair.split("=", 1) for pair in options.url)
    return _charted("race", options, *race(options.rounds, options.peers, urls))


def _charted(name: str, options: Namespace, text: str, standings: report.Standings) -> str:
    if options.write:
        report.write_chart(name, standings)
    return text


SECTIONS: dict[str, Callable[[Namespace], str]] = {
    "race": _race,
    "large-race": lambda options: _charted("large-race", options, *large_race(options.peers)),
    "mixture-race": lambda options: mixture_race(options.rounds, options.peers),
    "hybrid": lambda options: hybrid.measure(options.rounds),
    "classification": lambda options: classification(options.rounds),
    "embeddings": lambda options: embeddings(options.rounds),
    "mixed-load": lambda options: mixed_load.measure(options.rounds),
    "costs": lambda options: costs(options.rounds),
    "banned-text": lambda options: banned_text(options.rounds),
    "host-step": lambda options: host_step.measure(options.rounds, options.against),
    "busy-device": lambda options: busy_device.measure(options.rounds),
    "speculation": lambda options: speculation(options.rounds),
    "training": lambda options: training.measure(options.rounds),
    "growth": lambda options: growth(options.rounds),
    "scoring-memory": lambda options: scoring_memory.measure(),
    "large-model": lambda options: large_model.measure(),
    "sampler": lambda options: sampler_costs(),
    "gguf-race": lambda options: gguf_race(options.rounds, options.peers),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), help="the sections to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--url", action="append", default=[], metavar="NAME=URL", help="race this running server too")
    parser.add_argument("--against", metavar="COMMIT", help="in host-step, time this commit too")
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="leave out llama.cpp, OpenVINO and vLLM")
    parser.add_argument("--no-write", dest="write", action="store_false", help="leave the docs as they are")
    options = parser.parse_args()
    if options.rounds < 1 or not all("=" in pair for pair in options.url):
        parser.error("--rounds must be at least 1, and each --url must be NAME=URL")
    for name in options.only:
        text = SECTIONS[name](options)
        print(f"\n## {name}\n\n{text}", flush=True)
        if options.write:
            report.write_section(name, text)


if __name__ == "__main__":
    main()
