"""New weights without a restart give the bits of a restart, or are refused with nothing changed."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.adapters import write_adapter
from tests.engine.checkpoint.test_quantized import SIZES, compress
from tests.engine.models.driving import (
    EVERYTHING,
    PROMPTS,
    assert_same_runs,
    edit_json,
    run,
    run_requests,
    serve,
    transformers_model,
    worst_error,
)
from tests.engine.models.published import PUBLISHED, write_published
from tests.engine.test_adapters import QUICK
from tests.ops.conftest import reference
from tests.quantizing import edit_tensors
from tests.tiny import write_checkpoint
from trueodds.engine import EngineStopped, InvalidRequest, WeightVersion
from trueodds.engine.backend import Backend
from trueodds.engine.models.tuned.packing.update import Refiller
from trueodds.engine.request import Request
from trueodds.sampling.reference import ReferenceSampler

FILE = "model.safetensors"
LAST = "model.layers.1.self_attn.v_proj.weight"


def train(folder):
    def step(tensors):
        generator = torch.Generator().manual_seed(1)
        for name, tensor in tensors.items():
            if not name.endswith("layer_scalar"):
                tensor.mul_(1 + torch.randn(tensor.shape, generator=generator) / 10)

    edit_tensors(folder, step)
    return folder


@pytest.fixture
def newer(tiny_folder, tmp_path):
    return train(shutil.copytree(tiny_folder, tmp_path / "newer"))


@pytest.fixture(scope="module")
def engine(tiny_folder):
    """No update of it succeeds."""
    return serve(tiny_folder)


@pytest.mark.parametrize("name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in PUBLISHED])
def test_a_family_gets_the_bits_of_a_restart(name, tmp_path):
    engine = serve(write_published(tmp_path, name))
    before, fingerprint = run(engine), engine.fingerprint
    assert engine.update_weights(train(tmp_path)).number == 1
    after = run(engine)
    assert_same_runs(after, run(serve(tmp_path)))
    assert engine.fingerprint != fingerprint and not np.array_equal(after[0].logprobs, before[0].logprobs)


@pytest.mark.parametrize("options", [{"quantization": "int4"}, {"arithmetic": "bf16"}, {"dtype": "bfloat16"}], ids=str)
def test_new_weights_are_narrowed_as_at_a_start_and_keep_the_adapters(options, tiny_folder, newer, tmp_path):
    engine, fresh = (serve(folder, enable_lora=True, **options) for folder in (tiny_folder, newer))
    adapter, same = (it.load_adapter(write_adapter(tmp_path / "adapter", tiny_folder)) for it in (engine, fresh))
    run(engine, adapter=adapter)
    engine.update_weights(newer)
    assert_same_runs(run(engine, adapter=adapter), run(fresh, adapter=same))


@pytest.mark.parametrize("overlap", [False, True], ids=["cpu", "a step in flight"])
@pytest.mark.parametrize("name", ["llama", "Qwen3.5-35B-A3B, text", "gemma-4-E2B, text"])
def test_each_token_has_the_odds_of_the_version_that_it_names(name, overlap, tmp_path):
    """The update finds sequences that decode, that are half scored, and that wait."""
    folder = write_checkpoint(tmp_path) if name == "llama" else write_published(tmp_path, name)
    engine = serve(folder, Backend(reference(), ReferenceSampler, overlap=True) if overlap else None)
    first, events = transformers_model(folder), []
    second = transformers_model(train(folder))

    def between(step, emitted):
        events.extend(event for _, event in emitted)
        if step == 2:
            engine.update_weights(folder)

    runs = run_requests(engine, [Request(prompt, EVERYTHING) for prompt in PROMPTS[2::-1] + PROMPTS[3:]], between)
    seen = set()
    for index, own in enumerate(runs):
        numbers = [event.weight_version.number for event in events if event.index == index]
        seen.add(tuple(dict.fromkeys(numbers)))
        numbers = numbers[:1] * (len(own.logprobs) - len(numbers)) + numbers
        with torch.no_grad():
            by_version = [
                it(input_ids=torch.tensor([own.ids[:-1]])).logits[0].log_softmax(-1) for it in (first, second)
            ]
        expected = torch.stack([by_version[number][at] for at, number in enumerate(numbers)])
        np.testing.assert_allclose(own.logprobs, expected, atol=1e-4)
    assert seen == {(0, 1), (1,)}
    assert (engine.stats().blocks_held, engine.stats().slots_held) == (0, 0)


def test_clearing_the_cache_at_any_step_changes_no_bit(engine):
    params = replace(EVERYTHING, max_tokens=12, frequency_penalty=1.0)
    requests, expected = [Request(prompt, params) for prompt in PROMPTS], run(engine, params=params)
    for at in range(0, 20, 3):
        engine.clear_cache()
        assert_same_runs(
            run_requests(engine, requests, lambda step, _, at=at: step != at or engine.clear_cache()), expected
        )


def test_shards_without_a_config_and_narrower_floats_are_taken(tiny_folder, newer, tmp_path):
    model, engine = transformers_model(newer).bfloat16(), serve(tiny_folder)
    model.save_pretrained(folder := tmp_path / "shards", max_shard_size="50KB")
    expected = transformers_model(folder)
    (folder / "config.json").unlink()
    engine.update_weights(folder)
    assert worst_error(run(engine), expected) < 1e-4
    min(folder.glob("model-0*")).unlink()
    with pytest.raises(InvalidRequest, match="is missing"):
        engine.update_weights(folder)


def tensors(edit):
    return lambda folder: edit_tensors(folder, edit)


def rewritten(edit):
    return lambda folder: (folder / FILE).write_bytes(edit((folder / FILE).read_bytes()))


def as_pickle(folder):
    (folder / FILE).rename(folder / "weights.bin")
    (folder / f"{FILE}.index.json").write_text(json.dumps({"weight_map": {LAST: "weights.bin"}}))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (shutil.rmtree, "There is no folder"),
        (lambda folder: (folder / FILE).rename(folder / "pytorch_model.bin"), "must have model.safetensors"),
        (as_pickle, "must have model.safetensors"),
        (rewritten(lambda data: data[:-9]), "truncated"),
        (rewritten(lambda data: data[:-20_000] + bytes(20_000)), "half-written"),
        (rewritten(lambda data: data[:-200] + bytes(200)), "half-written"),
        (tensors(lambda it: it.pop(LAST)), "no tensor layers.1.self_attn.v_proj"),
        (tensors(lambda it: it.update(extra=torch.ones(3))), "no place for the tensor extra"),
        (tensors(lambda it: it.update({LAST: torch.ones(3, 64)})), r"v_proj.weight is \[3, 64\]"),
        (tensors(lambda it: it[LAST][5, 5].fill_(torch.inf)), "v_proj holds NaN or infinity"),
        (tensors(lambda it: it["model.norm.weight"][5].fill_(torch.nan)), "norms .* NaN"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), "differs in norm_eps"),
        (lambda folder: edit_json(folder / "config.json", rope_parameters={"rope_theta": 50}), "differs in rope"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_anything_changes(spoil, cause, engine, newer):
    before = run(engine, PROMPTS[:1])
    spoil(newer)
    with pytest.raises(InvalidRequest, match=cause):
        engine.update_weights(newer)
    assert engine.weight_version == WeightVersion()
    assert_same_runs(run(engine, PROMPTS[:1], cache_salt=str(newer)), before)


def overwrite(folder):
    with (folder / FILE).open("r+b") as file:
        file.seek(-4, 2)
        file.write(bytes(4))
    os.utime(folder / FILE, (0, 0))  # A coarse clock may not have moved.


def test_a_file_that_is_overwritten_after_its_check_is_refused(engine, newer):
    update = engine.live.check_update(newer, None)
    overwrite(newer)
    with pytest.raises(InvalidRequest, match="changed while it was read"):
        engine.update_weights(update)


def while_it_is_packed(monkeypatch, meddle):
    refill = Refiller.refill
    monkeypatch.setattr(Refiller, "refill", lambda *args: (meddle(), refill(*args)))


@pytest.mark.parametrize("meddle", [shutil.rmtree, train, lambda folder: (folder / FILE).chmod(0o400)])
def test_a_file_may_be_deleted_or_replaced_while_it_is_packed(meddle, tiny_folder, newer, monkeypatch):
    engine, expected = serve(tiny_folder), run(serve(newer))
    while_it_is_packed(monkeypatch, lambda: meddle(newer))
    engine.update_weights(newer)
    assert_same_runs(run(engine), expected)


def test_a_mixture_of_weights_is_never_served_and_another_update_mends_it(tiny_folder, newer, monkeypatch):
    expected = run(engine := serve(tiny_folder))
    while_it_is_packed(monkeypatch, lambda: overwrite(newer))
    with pytest.raises(EngineStopped, match=r"mixture of weights: .* changed while it was read"):
        engine.update_weights(newer)
    with pytest.raises(EngineStopped, match="cut short"):
        run(engine)
    engine.update_weights(tiny_folder)
    assert_same_runs(run(engine), expected)


def test_quantized_weights_take_others_of_their_kind(tmp_path):
    first, second, floats = (write_checkpoint(tmp_path / str(seed), seed=seed, **SIZES) for seed in range(3))
    compress(first, "W4A16"), compress(second, "W4A16")
    (engine := serve(first)).update_weights(second)
    assert_same_runs(run(engine), run(serve(second)))
    with pytest.raises(InvalidRequest, match=r"stored as torch\.float32, and is served in another layout, as 4-bit"):
        engine.update_weights(floats)


def test_other_ends_of_sequence_get_a_warning(tiny_folder, newer, caplog):
    edit_json(newer / "config.json", eos_token_id=[2, 9])
    serve(tiny_folder).update_weights(newer)
    assert "also ends replies at the ids [9]" in caplog.text


def test_what_would_be_rounded_or_untied_or_untuned_is_refused(tmp_path):
    def write(name, **fields):
        return write_checkpoint(tmp_path / name, **{"tie_word_embeddings": True} | fields)

    with pytest.raises(InvalidRequest, match="they are float32, and would be rounded to the served bfloat16"):
        serve(write("narrow", dtype=torch.bfloat16)).update_weights(tied := write("tied"))
    edit_tensors(write("apart"), lambda it: it.update({"lm_head.weight": it["model.embed_tokens.weight"] * 2}))
    for served, new in ((tied, tmp_path / "apart"), (tmp_path / "apart", tied)):
        with pytest.raises(InvalidRequest, match="tied"):
            serve(served).update_weights(new)
    with pytest.raises(InvalidRequest, match="only a model that generates on the tuned path"):
        serve(general := write("general", hidden_act="relu")).update_weights(general)
