from contextlib import contextmanager

from tests.server.asking import post
from tests.server.process import events_of

KEY, ADMIN_KEY = "for-users", "for-trainers"
MAX_LORAS, MASK_LIMIT = 2, 2000
# 10 ms a token.
SLOW = {"prompt": [5, 6, 7], "seed": 1, "logprobs": 0, "ignore_eos": True, "logits_processors": [{"name": "slow"}]}


def change(client, path, status=200, **body):
    response = client.post(path, json=body)
    assert response.status_code == status, response.text
    return response.json()


def load(admin, name, path, **fields):
    return change(admin, "/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **fields)


def odds(client, model=None, **fields):
    [choice] = post(client, **SLOW | {"model": model, "max_tokens": 3} | fields)["choices"]
    return choice["logprobs"]["token_logprobs"]


@contextmanager
def begun(client, **fields):
    """A stream whose first token has come. Gives a function that reads it to its end."""
    with client.stream("POST", "/v1/completions", json=SLOW | {"stream": True, "max_tokens": 400} | fields) as response:
        events = events_of(response.iter_lines())
        first = next(events)
        yield lambda: [first, *events]


def streamed(chunks, field="token_logprobs"):
    return [value for chunk in chunks for value in chunk["choices"][0]["logprobs"][field]]
