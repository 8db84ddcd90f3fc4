"""The start-up check passes sound kernels, and names each fault that is planted in them."""

from dataclasses import replace

import pytest
import torch

from tests.engine.models.driving import plan_line, run, serve, transformers_model, worst_error
from tests.gpu.device import DEVICE, sized
from tests.tiny import write_checkpoint
from trueodds.engine import EngineConfig
from trueodds.engine.backend import cuda_backend
from trueodds.engine.selfcheck import check_backend
from trueodds.ops.cuda import kernels as cuda_kernels
from trueodds.ops.cuda.graphs import DecodeGraphs
from trueodds.ops.cuda.kernels import CudaKernels
from trueodds.ops.reference import ReferenceKernels
from trueodds.sampling.cuda.sampler import CudaSampler
from trueodds.sampling.reference import ReferenceSampler

SETTINGS = [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False), (torch.bfloat16, True)]


@pytest.mark.parametrize(("dtype", "exact"), SETTINGS[: sized(3, 4)])
@pytest.mark.slow
def test_sound_kernels_are_chosen(dtype, exact, caplog):
    backend = cuda_backend(EngineConfig("any", exact=exact), DEVICE, dtype)
    assert "SELF-CHECK" not in caplog.text
    assert (type(backend.kernels), backend.make_sampler, backend.overlap) == (CudaKernels, CudaSampler, True)
    assert backend.kernels.batch_invariant == exact


def test_a_kernel_that_fails_is_named_loudly_and_the_reference_serves(monkeypatch, caplog, tmp_path):
    def refuse(*arguments):
        raise RuntimeError("ptxas gave up")

    for kernel in ("attend", "convolve", "delta_rule", "mix_experts"):
        monkeypatch.setattr(cuda_kernels, kernel, refuse)
    monkeypatch.setattr(cuda_kernels, "normalize", lambda x, norm, residual: x)
    backend = cuda_backend(EngineConfig("any"), DEVICE, torch.float32)
    [record] = [record for record in caplog.records if record.levelname == "ERROR"]
    for words in ("FAILED THEIR SELF-CHECK", "norm: AssertionError", "attention: RuntimeError: ptxas gave up"):
        assert words in record.message
    assert backend.kernels.device == DEVICE

    engine = serve(write_checkpoint(tmp_path), backend)
    assert "self-check FAILED" in plan_line(engine, "Device")
    assert worst_error(run(engine), transformers_model(tmp_path)) < 1e-4


@pytest.mark.parametrize(
    ("method", "check"),
    [
        ("embed", "embedding"),
        ("norm", "norm"),
        ("linear", "linear"),
        ("multiply", "multiply"),
        ("mix_experts", "experts"),
        ("logits", "logits"),
        ("store_kv", "attention"),
        ("attend", "attention"),
        ("convolve", "convolution"),
        ("delta_rule", "delta rule"),
    ],
)
def test_a_result_that_is_a_fifth_off_is_found_even_in_bf16(method, check):
    def skewed(self, *arguments, **options):
        return 1.2 * getattr(ReferenceKernels, method)(self, *arguments, **options)

    kernels = type("Skewed", (ReferenceKernels,), {method: skewed})(DEVICE, torch.bfloat16)
    assert check in failed(kernels, ReferenceSampler)


@pytest.mark.parametrize(("method", "field"), [("attend", "sinks"), ("store_kv", "v_norm")])
def test_attention_that_ignores_a_field_is_found(method, field):
    def ignoring(self, x, attention, *rest):
        return getattr(ReferenceKernels, method)(self, x, replace(attention, **{field: None}), *rest)

    kernels = type("Ignoring", (ReferenceKernels,), {method: ignoring})(DEVICE, torch.bfloat16)
    assert failed(kernels, ReferenceSampler) == ["sinks and shared KV"]


@pytest.mark.parametrize(("method", "check"), [("convolve", "convolution"), ("delta_rule", "delta rule")])
def test_a_state_that_is_not_carried_on_is_found(method, check):
    def afresh(self, *arguments):
        *rest, batch = arguments
        return getattr(ReferenceKernels, method)(self, *rest, replace(batch, loads=torch.zeros_like(batch.loads)))

    kernels = type("Afresh", (ReferenceKernels,), {method: afresh})(DEVICE, torch.bfloat16)
    assert failed(kernels, ReferenceSampler) == [check]


def test_a_graph_that_replays_an_old_result_is_found():
    def record(step):
        result = step()
        return lambda: result

    class Stale(ReferenceKernels):
        def capture(self, *arguments):
            return DecodeGraphs(*arguments, record)

    assert failed(Stale(DEVICE), ReferenceSampler) == ["captured graph"]


def test_a_sampler_that_loses_its_counts_is_found():
    class Forgetful(ReferenceSampler):
        def _record(self, row, token):
            self.table.last_token.device[row] = token

    assert failed(ReferenceKernels(DEVICE), Forgetful) == ["sampler"]


def failed(kernels, make_sampler):
    return [failure.partition(":")[0] for failure in check_backend(kernels, make_sampler)]
