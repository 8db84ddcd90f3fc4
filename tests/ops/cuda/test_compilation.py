"""The model's kernels compile for real cards, at real models' sizes. `meta` tensors also prove that nothing syncs."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.gpu.aot import ARCHITECTURES, compile_launches
from trueodds.engine.models.tuned.decoder import Decoder
from trueodds.engine.models.tuned.layers import Mlp, Output, SelfAttention
from trueodds.ops.batch import Span, make_batch
from trueodds.ops.cuda.kernels import CudaKernels
from trueodds.ops.protocol import Attention, Matrix, Norm

pytestmark = pytest.mark.slow

META = torch.device("meta")


@dataclass(frozen=True)
class Shape:
    dtype: torch.dtype
    vocabulary: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    rotated: int
    qk_norm: bool = False
    bias: bool = False
    gemma: bool = False  # Caps, a window, a scaled embedding, GELU and norms after each half of a layer.
    gpt2: bool = False  # Layer norm, learned positions, GELU and no gate.


# Between them: every dtype, every tiling, and each side of every compile-time branch.
SHAPES = {
    "SmolLM2-135M": Shape(torch.bfloat16, 49152, 576, 1536, 9, 3, 64, 64),
    "Qwen3-8B": Shape(torch.bfloat16, 151936, 4096, 12288, 32, 8, 128, 128, qk_norm=True),
    "Gemma-2-9B": Shape(torch.bfloat16, 256000, 3584, 14336, 16, 8, 256, 256, gemma=True),
    "an odd head, partly rotated": Shape(torch.float16, 32064, 3072, 8192, 32, 32, 96, 48, bias=True),
    "GPT-2": Shape(torch.float32, 50257, 768, 3072, 12, 12, 64, 0, bias=True, gpt2=True),
}
WARM_UP = [[Span(0, 0, 2)], [Span(0, 2, 1)]]
# Triton would specialise on counts of 1 and on multiples of 16.
LATER = [
    [Span(0, 0, 16)],
    [Span(0, 0, 8192)],
    [Span(row, 40, 1) for row in range(16)],
    [Span(row, 4000, 1) for row in range(255)],
    [Span(0, 100, 1), Span(1, 0, 333), Span(2, 7, 1)],
]


def build(shape, exact):
    kernels = CudaKernels(META, shape.dtype, exact=exact)

    def norm(width):
        vector = torch.empty(width, device=META)
        return Norm(vector, 1e-6, vector if shape.gpt2 else None, shape.gpt2)

    def matrix(outputs, inputs, bias=shape.bias, **options):
        biases = torch.empty(outputs, device=META) if bias else None
        return kernels.pack(Matrix([torch.empty(outputs, inputs, device=META)], biases, **options))

    attention = Attention(shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim**-0.5)
    if shape.rotated:
        attention = replace(attention, rotary=torch.empty(8192, shape.rotated, device=META))
    if shape.qk_norm:
        attention = replace(attention, q_norm=norm(shape.head_dim), k_norm=norm(shape.head_dim))
    if shape.gemma:
        attention = replace(attention, soft_cap=50.0, window=4096)
    after, gated = norm(shape.hidden) if shape.gemma else None, not shape.gpt2
    activation = "gelu_tanh" if shape.gemma or shape.gpt2 else "silu"
    qkv = matrix((shape.heads + 2 * shape.kv_heads) * shape.head_dim, shape.hidden)
    output = Output(matrix(shape.hidden, shape.heads * shape.head_dim), after)
    mixer = SelfAttention(0, norm(shape.hidden), qkv, attention, output)
    up = matrix(shape.mlp * (1 + gated), shape.hidden, activation=activation, gated=gated)
    mlp = Mlp(norm(shape.hidden), up, Output(matrix(shape.hidden, shape.mlp), after))
    table = matrix(shape.vocabulary, shape.hidden, bias=False)
    return Decoder(
        kernels=kernels,
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        embedding=table,
        embedding_scale=shape.hidden**0.5 if shape.gemma else 1.0,
        positions=matrix(1024, shape.hidden, bias=False) if shape.gpt2 else None,
        layers=[(mixer, mlp), (replace(mixer, index=1, attention=replace(attention, window=None)), mlp)],
        final_norm=norm(shape.hidden),
        head=table,
        logit_cap=30.0 if shape.gemma else None,
    )


def run(batches):
    table = torch.empty(257, 512, dtype=torch.int32, device=META)
    for shape in SHAPES.values():
        for exact in (False, True):
            model = build(shape, exact)
            pool = model.allocate(30_000, 8192, table)
            for spans in batches:
                pool.copy_blocks([(1, 2)] * len(spans))
                batch = make_batch([0] * sum(span.length for span in spans), spans, [1] * len(spans), table)
                model.logits(model.forward(batch))


def warm_up():
    run(WARM_UP)


def serve():
    run(LATER)


@pytest.fixture(scope="module")
def compiled():
    return compile_launches("trueodds.ops.cuda", warm_up, serve)


def test_every_kernel_compiles_for_both_architectures(compiled):
    assert compiled.unreached == []
    assert {launch.architecture for launch in compiled.launches} == set(ARCHITECTURES)


def test_no_variant_spills_registers_or_outgrows_shared_memory(compiled):
    assert compiled.over_budget() == set()


def test_no_batch_compiles_anything_that_the_warm_up_did_not(compiled):
    assert [launch for launch in compiled.launches if launch.workload != "warm_up"] == []


def test_sixteen_bits_use_the_tensor_cores_and_fp32_is_not_cut_to_tf32(compiled):
    products = [launch for launch in compiled.launches if launch.kernel in ("_attend", "_matmul")]
    assert {
        (launch.constants.split()[0], launch.uses(r"mma.*\.f32\.b?f16"), launch.uses("tf32")) for launch in products
    } == {
        ("*bf16", True, False),
        ("*fp16", True, False),
        ("*fp32", False, False),
    }
