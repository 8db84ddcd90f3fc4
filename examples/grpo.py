"""Teaches a model by GRPO to answer without the letter e. It needs `pip install peft`, and a server:

trueodds serve HuggingFaceTB/SmolLM2-135M-Instruct --enable-lora --weights-dir DIR
python examples/grpo.py DIR

The server draws the rollouts. This process trains a LoRA adapter, and hands it over after each step.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

TOPICS = ["the sea", "a cat", "rain", "a city", "music", "the moon", "bread", "a train"]
PROMPTS_A_STEP, GROUP, TOKENS = 2, 8, 16
TEMPERATURE, TOP_P = 1.1, 0.9
LEARNING_RATE, CLIP = 1e-3, 0.2


class Progress(NamedTuple):
    reward: float  # The step's mean.
    ratio_error: float  # How far any token's importance ratio was from 1.


def reward_of(text: str) -> float:
    """The share of its words that have no e. Each counts once, and a short reply gains nothing."""
    return len({word for word in text.lower().split() if "e" not in word and word.isalpha()}) / TOKENS


def post(url: str, **body: Any) -> Any:
    with urlopen(url, json.dumps(body).encode()) as reply:
        return json.load(reply)


def hand_over(model: Any, folder: Path, url: str) -> None:
    """From now on, the server's model "policy" is the adapter as it stands."""
    model.save_pretrained(str(folder / "policy"), save_embedding_layers=False)
    post(f"{url}/v1/load_lora_adapter", lora_name="policy", lora_path="policy", load_inplace=True)


def logprobs_of(model: Any, prompt: list[int], rollouts: list[dict[str, Any]]) -> list[Tensor]:
    """As the server drew them: after the temperature, and among the ids of each token's sampling mask."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt + it["token_ids"]) for it in rollouts], batch_first=True)
    logits = model(input_ids=ids[:, :-1], logits_to_keep=ids.shape[1] - len(prompt)).logits / TEMPERATURE
    found = []
    for rows, rollout in zip(logits, rollouts, strict=True):
        positions = zip(rows, rollout["token_ids"], rollout["sampling_mask"], strict=False)
        found.append(torch.stack([row[token] - row[mask].logsumexp(0) for row, token, mask in positions]))
    return found


def learn_from_group(model: Any, tokenizer: Any, url: str, topic: str, seed: int) -> Progress:
    """Adds the gradient of one prompt's rollouts."""
    messages = [{"role": "user", "content": f"Say something about {topic}."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    params = {"n": GROUP, "max_tokens": TOKENS, "temperature": TEMPERATURE, "top_p": TOP_P, "seed": seed, "logprobs": 0}
    asked = {"model": "policy", "token_ids": prompt, "sampling_params": params, "return_sampling_mask": True}
    rollouts = post(f"{url}/inference/v1/generate", **asked)["choices"]

    rewards = torch.tensor([reward_of(tokenizer.decode(it["token_ids"], skip_special_tokens=True)) for it in rollouts])
    scores = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    advantages = scores.repeat_interleave(torch.tensor([len(it["token_ids"]) for it in rollouts]))
    drawn = torch.tensor([entry["logprob"] for it in rollouts for entry in it["logprobs"]["content"]])
    ratios = (torch.cat(logprobs_of(model, prompt, rollouts)) - drawn).exp()
    loss = -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    loss.backward()
    return Progress(float(rewards.mean()), float((ratios.detach() - 1).abs().max()))


def main(argv: Sequence[str] | None = None) -> list[Progress]:
    parser = argparse.ArgumentParser(description="Prints each step's mean reward.")
    parser.add_argument("folder", type=Path, help="the server's --weights-dir")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one that it serves")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)  # As the server computes.
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=LEARNING_RATE)
    hand_over(model, options.folder, options.url)
    curve = []
    for step in range(options.steps):
        seeds = range(step * PROMPTS_A_STEP, (step + 1) * PROMPTS_A_STEP)
        groups = [learn_from_group(model, tokenizer, options.url, TOPICS[seed % len(TOPICS)], seed) for seed in seeds]
        optimizer.step()
        optimizer.zero_grad()
        hand_over(model, options.folder, options.url)
        reward, error = sum(it.reward for it in groups) / len(groups), max(it.ratio_error for it in groups)
        print(f"step {step:2}  ratios 1 ± {error:.0e}  reward {reward:.2f} {'#' * round(40 * reward)}", flush=True)
        curve.append(Progress(reward, error))
    return curve


if __name__ == "__main__":
    main()
