"""Prints digests of a seeded reply and a scored text, for each setting whose bits are the same on every processor.

usage: python -m tests.engine.recorded [SETTING ...]
"""

import hashlib
import json
import struct
import sys

from trueodds.engine import Engine, EngineConfig, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"fp32": {}, "int8": {"arithmetic": "int8"}, "int8-weights": {"quantization": "int8"}}
# Longer than one segment of attention.
SCORED = " ".join(f"{number} times {number} is {number * number}." for number in range(3, 26))
REPLY = SamplingParams(
    seed=11, max_tokens=16, temperature=0.9, top_p=0.97, min_p=0.001, logprobs=5, logprobs_detail=True, ignore_eos=True
)


def digest(entries):
    content = hashlib.sha256()
    for entry in entries:
        content.update(struct.pack("<iff", entry.token_id, entry.logprob, entry.entropy or 0))
        content.update(entry.top_ids.tobytes() + entry.top_logprobs.tobytes())
    return content.hexdigest()[:16]


def digests(setting):
    engine = Engine(EngineConfig(MODEL, device="cpu", kv_cache_memory=2**26, **SETTINGS[setting]))
    encode = engine.checkpoint.tokenizer.encode
    [reply] = engine.generate([encode("The old lighthouse")], REPLY)
    [scored] = engine.generate([encode(SCORED)], SamplingParams(max_tokens=0, prompt_logprobs=2))
    assert len(scored.prompt_logprobs) > 256
    return {
        "reply": digest(reply.logprobs),
        "scored": digest(scored.prompt_logprobs),
        "fingerprint": engine.fingerprint,
    }


if __name__ == "__main__":
    print(json.dumps({setting: digests(setting) for setting in sys.argv[1:] or SETTINGS}))
