"""Answers a file of questions with no server: `python examples/offline_batch.py MODEL questions.txt > answers.jsonl`.

The engine batches them all. On the CPU, an answer's bits do not depend on the other lines of the file.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path

from trueodds.engine import Engine, EngineConfig, SamplingParams


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Prints one line of JSON for each question.")
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("questions", type=Path, help="a text file with one question a line")
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    try:
        lines = options.questions.read_text(encoding="utf-8-sig").split("\n")  # splitlines would also part at U+2028.
    except UnicodeDecodeError as error:
        parser.error(f"line {len(error.object[: error.end].splitlines())} of {options.questions} is not UTF-8")
    questions = {number: line for number, line in enumerate(lines, start=1) if line.strip()}
    params = SamplingParams(
        max_tokens=options.max_tokens, temperature=options.temperature, seed=options.seed, logprobs=0
    )

    engine = Engine(EngineConfig(options.model))
    tokenizer = engine.checkpoint.tokenizer
    if tokenizer is None:
        parser.error("the model has no tokenizer")
    prompts = []
    for number, question in questions.items():
        chat = [{"role": "user", "content": question}]
        text = str(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        prompts.append(tokenizer.encode(text, add_special_tokens=False))
        if len(prompts[-1]) >= engine.plan.max_model_len:
            parser.error(f"line {number} of {options.questions} is too long for the model's context")
    for question, completion in zip(questions.values(), engine.generate(prompts, params), strict=True):
        record = {
            "question": question,
            "answer": tokenizer.decode(completion.token_ids, skip_special_tokens=True),
            "finish_reason": completion.finish_reason,
            # The log of the chance that these settings draw this very answer.
            "logprob": math.fsum(entry.logprob for entry in completion.logprobs or ()),
        }
        print(json.dumps(record))


if __name__ == "__main__":
    main()
