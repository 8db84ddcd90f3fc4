"""Collects a teacher's odds for distillation: `python examples/teacher_logprobs.py texts.txt > targets.jsonl`.

Row i of `top_ids` and `top_logprobs` is the teacher's prediction of token i + 1. `rest` is the mass that it leaves out.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openai import OpenAI

TEXTS_AT_ONCE = 16


def targets(choice: dict[str, Any], alternatives: int) -> dict[str, Any]:
    top_ids, top_logprobs = [], []
    for position in choice["prompt_logprobs"][1:]:  # Nothing predicts the first token.
        # The text's own token is listed too, even if its rank is lower.
        best = sorted(position.items(), key=lambda entry: entry[1]["rank"])[:alternatives]
        top_ids.append([int(token_id) for token_id, _ in best])
        top_logprobs.append([odds["logprob"] for _, odds in best])
    rest = [max(0.0, 1 - math.fsum(map(math.exp, row))) for row in top_logprobs]
    return {"token_ids": choice["prompt_token_ids"], "top_ids": top_ids, "top_logprobs": top_logprobs, "rest": rest}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Prints one line of JSON for each text.")
    parser.add_argument("texts", type=Path, help="a text file with one text a line")
    parser.add_argument("--alternatives", type=int, default=20)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args(argv)
    try:
        lines = options.texts.read_text(encoding="utf-8-sig").split("\n")  # splitlines would also part at U+2028.
    except UnicodeDecodeError as error:
        parser.error(f"line {len(error.object[: error.end].splitlines())} of {options.texts} is not UTF-8")
    texts = [line for line in lines if line.strip()]

    client = OpenAI(base_url=f"{options.url}/v1", api_key="none")
    asked = {"max_tokens": 0, "prompt_logprobs": options.alternatives, "return_token_ids": True}
    for start in range(0, len(texts), TEXTS_AT_ONCE):
        body = {"prompt": texts[start : start + TEXTS_AT_ONCE], **asked}
        for choice in client.post("/completions", body=body, cast_to=dict[str, Any])["choices"]:
            print(json.dumps(targets(choice, options.alternatives)))


if __name__ == "__main__":
    main()
