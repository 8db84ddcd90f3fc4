"""What scoring long prompts adds to the server's memory. All their logits at once would take over 6 GB."""

from benchmarks import contenders
from benchmarks.growth import with_peak_growth
from benchmarks.limits import SMOLLM2_135M
from benchmarks.workloads import random_ids

PROMPTS, TOKENS, ALTERNATIVES = 4, 8000, 5


def measure() -> str:
    prompts = [random_ids(TOKENS) for _ in range(PROMPTS)]
    body = {"prompt": prompts, "echo": True, "logprobs": ALTERNATIVES, "max_tokens": 0}
    # Room for all four, so that none reuses the memory of another.
    with contenders.trueodds("--kv-cache-memory", "2GiB") as server, contenders.turn(server):

        def score() -> int:
            return sum(len(choice["logprobs"]["top_logprobs"]) for choice in server.client.complete(body)["choices"])

        scored, grown = with_peak_growth(server, score)
    if scored != PROMPTS * TOKENS:
        raise RuntimeError(f"The server scored {scored} of {PROMPTS * TOKENS} tokens.")
    kv = scored * SMOLLM2_135M.kv_bytes
    return (
        f"{PROMPTS} prompts of {TOKENS:,} tokens, scored at once with {ALTERNATIVES} alternatives, add "
        f"{grown / 1e6:,.0f} MB at the peak: {kv / 1e6:,.0f} MB of KV and {(grown - kv) / 1e6:,.0f} MB beyond it."
    )
