"""Sorts texts into labels with a running server: `python examples/classify_by_label.py texts.txt sports politics`.

Nothing is generated or parsed: the server scores each label, of however many tokens, as the answer to a question.
"""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from openai import OpenAI


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Prints one line of JSON for each text.")
    parser.add_argument("texts", type=Path, help="a text file with one text a line")
    parser.add_argument("labels", nargs="+")
    parser.add_argument("--question", default="What is the topic?")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args(argv)
    try:
        lines = options.texts.read_text(encoding="utf-8-sig").split("\n")  # splitlines would also part at U+2028.
    except UnicodeDecodeError as error:
        parser.error(f"line {len(error.object[: error.end].splitlines())} of {options.texts} is not UTF-8")
    texts = [line for line in lines if line.strip()]

    client = OpenAI(base_url=f"{options.url}/v1", api_key="none")
    model = client.models.list().data[0].id

    def classify(text: str) -> str:
        decision = client.decisions.create(
            model=model,
            input=text,
            questions=[
                {
                    "type": "choice",
                    "instructions": options.question,
                    "choices": [{"value": it} for it in options.labels],
                }
            ],
        )
        [answer] = decision.answers
        assert answer.type == "choice"
        odds = {each.value: each.probability for each in answer.probabilities}
        return json.dumps({"text": text, "label": answer.choice, "probabilities": odds})

    with ThreadPoolExecutor(16) as pool:  # The server batches what arrives together.
        for line in pool.map(classify, texts):
            print(line)


if __name__ == "__main__":
    main()
