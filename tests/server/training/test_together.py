"""A trainer changes everything that it can, while clients stream and leave."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from tests.server.asking import post
from tests.server.process import events_of, metric, wait_for, wait_until_idle
from tests.server.training.asking import KEY, MAX_LORAS, SLOW, change, load, streamed

CHANGES = int(os.environ.get("TRAINER_CHANGES", 40))
WEIGHTS, ADAPTERS = ("first", "second"), ("b", "c")


def listen(server, seed, done):
    """Returns the streams that it read to their ends."""
    source, streams = random.Random(seed), []
    with server.client(KEY) as client:
        while not done.is_set():
            own = {"model": source.choice(["tiny", "a", "policy"]), "seed": source.randrange(3), "max_tokens": 8}
            body = SLOW | own | {"stream": True, "return_token_ids": True, "logprobs_mode": "raw_logprobs"}
            with client.stream("POST", "/v1/completions", json=body) as response:
                assert response.status_code == 200 or (response.status_code, own["model"]) == (404, "policy")
                events = events_of(response.iter_lines())
                if response.status_code == 200 and source.random() < 0.3:
                    next(events)
                elif response.status_code == 200:
                    streams.append(list(events))
    return streams


def meddle(admin, source, updates):
    match source.randrange(5):
        case 0:
            name = source.choice(WEIGHTS)
            updates[change(admin, "/update_weights", weight_dir=name)["weight_version"]] = name
        case 1:
            admin.post("/v1/unload_lora_adapter", json={"lora_name": "policy"})
        case 2:
            change(admin, source.choice(["/pause?mode=keep", "/pause?mode=wait", "/reset_prefix_cache"]))
        case _:
            replaced = admin.post(
                "/load_lora_adapter", json={"lora_name": "policy", "lora_path": source.choice(ADAPTERS)}
            )
            assert replaced.status_code in (200, 503)


def test_each_token_has_the_bits_of_its_version_and_nothing_leaks(trained, admin, user):
    source, done, updates = random.Random(0), threading.Event(), {}
    with ThreadPoolExecutor(6) as pool:
        listeners = [pool.submit(listen, trained, seed, done) for seed in range(6)]
        try:
            for _ in range(CHANGES):
                meddle(admin, source, updates)
                meddle(admin, source, updates)
                change(admin, "/resume")
                steps = metric(user, "trueodds:steps_total")
                wait_for(lambda steps=steps: metric(user, "trueodds:steps_total") > steps, "a step")
        finally:
            done.set()
            change(admin, "/resume")
    streams = [stream for listener in listeners for stream in listener.result()]
    assert any(len({chunk["weight_version"] for chunk in stream}) > 1 for stream in streams)
    wait_until_idle(user)

    texts = [SLOW["prompt"] + [token for it in stream for token in it["choices"][0]["token_ids"]] for stream in streams]
    scores, named = {}, {}
    for weights, adapter in product(WEIGHTS, ADAPTERS):
        change(admin, "/update_weights", weight_dir=weights)
        load(admin, "policy", adapter, load_inplace=True)
        for model in ("tiny", "a", "policy"):
            reply = post(user, model=model, prompt=texts, echo=True, logprobs=0, max_tokens=0)
            named[reply["system_fingerprint"]] = served = weights, adapter if model == "policy" else model
            scores[served] = [it["logprobs"]["token_logprobs"][3:] for it in reply["choices"]]
    for index, stream in enumerate(streams):
        runs = [run for chunk in stream for run in chunk["choices"][0]["weight_versions"]]
        versions = [run["version"] for run in runs for _ in range(run["tokens"])]
        first, adapter = named[stream[0]["system_fingerprint"]]  # It keeps that adapter.
        expected = [
            scores[updates[it] if it > versions[0] else first, adapter][index][at] for at, it in enumerate(versions)
        ]
        assert streamed(stream) == expected and len(expected) == 8
    for _ in range(2 * MAX_LORAS):
        load(admin, "policy", "b", load_inplace=True)
