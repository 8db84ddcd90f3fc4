"""Models that pool, as a card runs them."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.engine.models.driving import random_ids
from tests.gpu.device import DEVICE, sized
from tests.pooling.checkpoints import add_modules, dense, pooling, write
from trueodds.engine import Engine, EngineConfig, runner
from trueodds.engine.backend import Backend, card_backend
from trueodds.engine.card import Card
from trueodds.engine.checkpoint.checkpoint import Checkpoint
from trueodds.ops.cuda.kernels import CudaKernels
from trueodds.ops.reference import ReferenceKernels
from trueodds.ops.state import StateTable
from trueodds.sampling.cuda.sampler import CudaSampler
from trueodds.sampling.reference import ReferenceSampler

CLASSIFIER, LENGTHS = "ForSequenceClassification", sized([20, 1, 7], [90, 1, 7, 64, 33, 65])
MODELS = {
    "an encoder": lambda folder: add_modules(write(folder), pooling(["mean", "max", "weightedmean"]), dense(192, 8)),
    "a cross-encoder": lambda folder: write(folder, "xlm-roberta", CLASSIFIER),
    "a reward model": lambda folder: write(folder, "llama", CLASSIFIER, num_labels=1),
    "another encoder": lambda folder: write(folder, "distilbert"),
}


def load(folder, backend):
    small = {"max_model_len": max(LENGTHS), "max_num_seqs": 3, "max_num_batched_tokens": max(LENGTHS) + 4}
    return Engine(EngineConfig(str(folder), kv_cache_memory=2**23, **small), backend=backend)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [
        ("a cross-encoder", torch.float32, 1e-4),
        *(pytest.param(name, torch.float16, 0.05, marks=pytest.mark.slow) for name in MODELS),
    ],
)
def test_it_matches_the_reference_and_keeps_its_bits(name, dtype, tolerance, tmp_path, monkeypatch):
    folder, prompts = MODELS[name](tmp_path), [random_ids(length, length) for length in LENGTHS]
    types = [[at % 2 for at in range(length)] for length in LENGTHS]
    expected = load(folder, Backend(ReferenceKernels(torch.device("cpu")), ReferenceSampler)).pool(prompts, types)
    monkeypatch.setattr(runner, "StateTable", partial(StateTable, staged=True))
    engine = load(folder, Backend(CudaKernels(DEVICE, dtype, exact=True), CudaSampler, overlap=True))
    np.testing.assert_allclose(found := engine.pool(prompts, types), expected, rtol=0, atol=tolerance)
    engine.clear_cache()
    np.testing.assert_array_equal(engine.pool(prompts[2:3], types[2:3])[0], found[2])


@pytest.mark.slow
def test_an_encoder_s_kernels_are_self_checked(tmp_path, monkeypatch):
    choose = partial(card_backend, EngineConfig("any"), Checkpoint.open(str(write(tmp_path))), Card(DEVICE, (9, 0)))
    assert type(choose(torch.float16).kernels) is CudaKernels
    sound = CudaKernels.attend_both_ways
    monkeypatch.setattr(CudaKernels, "attend_both_ways", lambda *arguments: 1.2 * sound(*arguments))
    assert "self-check FAILED" in choose(torch.float16).name
