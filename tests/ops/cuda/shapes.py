"""Real models' shapes, and a pass on `meta` tensors that makes each kind of kernel call that they need once."""

from dataclasses import dataclass, replace

import torch

from trueodds.ops.cuda.kernels import CudaKernels
from trueodds.ops.protocol import (
    Activation,
    Adapters,
    Attention,
    ClampedSwiglu,
    Convolution,
    DeltaRule,
    Experts,
    Matrix,
    Norm,
)

META = torch.device("meta")


@dataclass(frozen=True)
class Shape:
    dtype: torch.dtype
    vocabulary: int
    hidden: int
    mlp: int  # Or one expert's.
    attentions: list[tuple[int, int, int, int]]  # Heads, KV heads, a head's width, and how much of that is rotated.
    activation: Activation = "silu"
    experts: tuple[int, int] | None = None  # How many there are, and how many a token gets.
    delta: tuple[int, int, int, int] | None = None  # Key heads, value heads, and their widths.
    qk_norm: bool = False
    bias: bool = False
    sinks: bool = False
    gates: bool = False  # Sigmoids scale attention's output, and a shared expert's.
    gemma: int = 0  # Its generation. A scaled embedding, capped logits, a window, and norms after each half of a layer.
    gpt2: bool = False  # Layer norm, learned positions and no gate.
    encoder: bool = False
    unusual: bool = False  # A biased convolution of three taps, and shares of all the experts.


BF16, GELU = torch.bfloat16, "gelu_tanh"
# Between them: every dtype, every tiling, and each side of every compile-time branch.
SHAPES = {
    "SmolLM2-135M": Shape(BF16, 49152, 576, 1536, [(9, 3, 64, 64)]),
    "Qwen3-8B": Shape(BF16, 151936, 4096, 12288, [(32, 8, 128, 128)], qk_norm=True),
    "Gemma-2-9B": Shape(BF16, 256000, 3584, 14336, [(16, 8, 256, 256)], GELU, gemma=2),
    "GPT-2": Shape(torch.float32, 50257, 768, 3072, [(12, 12, 64, 0)], GELU, bias=True, gpt2=True),
    "MiniLM-L6": Shape(torch.float16, 30522, 384, 1536, [(12, 12, 32, 0)], "gelu", bias=True, gpt2=True, encoder=True),
    "Mixtral-8x7B": Shape(BF16, 32000, 4096, 14336, [(32, 8, 128, 128)], experts=(8, 2)),
    "gpt-oss-20b": Shape(
        BF16, 201088, 2880, 2880, [(64, 8, 64, 64)], ClampedSwiglu(1.702, 7.0), (32, 4), bias=True, sinks=True
    ),
    "Qwen3.5-35B-A3B": Shape(
        BF16, 248320, 2048, 512, [(16, 2, 256, 64)], "silu", (256, 8), (16, 32, 128, 128), qk_norm=True, gates=True
    ),
    "gemma-4-26B-A4B": Shape(
        BF16, 262144, 2816, 704, [(16, 8, 256, 256), (16, 2, 512, 512)], GELU, (128, 8), qk_norm=True, gemma=4
    ),
    "odd sizes": Shape(
        torch.float16,
        32064,
        3072,
        8192,
        [(32, 32, 96, 48)],
        "silu",
        (60, 6),
        (16, 48, 96, 192),
        bias=True,
        unusual=True,
    ),
    "a hybrid in fp32": Shape(
        torch.float32, 50257, 768, 3072, [(16, 2, 512, 128)], GELU, (8, 2), (16, 16, 128, 128), bias=True
    ),
}


def floats(*shape):
    return torch.empty(shape, device=META)


class Model:
    def __init__(self, shape, exact, block_table):
        self._shape, self._kernels = shape, CudaKernels(META, shape.dtype, exact=exact)
        self._table = self._weight(shape.vocabulary, shape.hidden, bias=False)
        self._attentions = [self._attention(*sizes) for sizes in shape.attentions]
        self.pool = self._kernels.allocate_kv(self._attentions, 30_000)
        self._captured = self._kernels.capture(self._forward, 8192, block_table)

    def logits(self, batch):
        return self._kernels.logits(self._captured(batch), self._table, soft_cap=30.0 if self._shape.gemma else None)

    def _forward(self, batch):
        shape, kernels = self._shape, self._kernels
        x = kernels.embed(batch.token_ids, self._table, scale=shape.hidden**0.5 if shape.gemma else 1.0)
        if shape.gpt2:
            x = kernels.embed(batch.tokens.positions, self._table, residual=x)
        if shape.delta:
            x = self._recur(x, batch)
        for layer, attention in enumerate(self._attentions):
            self._attend(x, attention, layer, batch)
            if shape.gemma == 4:  # As in its smaller models.
                self._attend(x, replace(attention, shares_kv=True, k_norm=None, v_norm=None), layer, batch)
            if shape.encoder:
                kernels.attend_both_ways(self._from_stream(x, attention.qkv_width), attention.heads, 0.2, batch.tokens)
        self._adapt(x, batch)
        x = self._feed_forward(kernels.take(x, batch.output_index))
        if shape.encoder:
            x = kernels.linear(x, self._weight(shape.hidden, shape.hidden, activation="tanh"))
        return kernels.norm(x, self._norm(shape.hidden))

    def _adapt(self, x, batch):
        weight, slots = self._weight(2 * self._shape.mlp, self._shape.hidden), batch.tokens.block_table[:, :1]
        bank = self._kernels.allocate_bank(weight, 13, 10 if self._shape.unusual else 48)
        return self._kernels.linear(x, weight, adapters=Adapters(bank, batch.tokens.rows, slots))

    def _attend(self, x, attention, layer, batch):
        kernels = self._kernels
        queries = kernels.store_kv(self._from_stream(x, attention.qkv_width), attention, self.pool, layer, batch.tokens)
        out = kernels.attend(queries, attention, self.pool, layer, batch.tokens)
        kernels.attend(kernels.take(queries, batch.output_index), attention, self.pool, layer, batch.outputs)
        if self._shape.gates:
            out = kernels.multiply(out, self._from_stream(x, out.shape[1], activation="sigmoid"))
        return self._to_stream(out, x)

    def _recur(self, x, batch):
        key_heads, heads, key_dim, value_dim = sizes = self._shape.delta
        kernels, channels = self._kernels, 2 * key_heads * key_dim + heads * value_dim
        convolution = Convolution(floats(4, channels), silu=True)
        if self._shape.unusual:
            convolution = Convolution(floats(3, channels), floats(channels))
        rule = DeltaRule(*sizes, floats(heads), floats(heads), self._norm(value_dim))
        tails, memories = (kernels.allocate_states(600, mixer.state_floats) for mixer in (convolution, rule))
        qkv = kernels.convolve(self._from_stream(x, channels), convolution, tails, batch)
        gates = self._from_stream(x, heads * (value_dim + 2))
        return self._to_stream(kernels.delta_rule(qkv, gates, rule, memories, batch), x)

    def _feed_forward(self, x):
        shape, kernels = self._shape, self._kernels
        up = {"outputs": shape.mlp * (1 if shape.gpt2 else 2), "activation": shape.activation, "gated": not shape.gpt2}
        out = self._to_stream(self._from_stream(x, **up), x)
        if shape.experts is None:
            return out
        count, top_k = shape.experts
        ups, downs = self._matrix(inputs=shape.hidden, **up), self._matrix(shape.hidden, shape.mlp)
        stacks = self._stack(ups, count), self._stack(downs, count)
        scales = floats(count) if shape.gemma else None
        experts = Experts(self._weight(count, shape.hidden), *stacks, top_k, not shape.unusual, scales)
        factor = self._from_stream(x, 1, activation="sigmoid") if shape.gates else 0.5
        return kernels.multiply(out, factor, residual=kernels.mix_experts(x, x, experts))

    def _from_stream(self, x, outputs, **options):
        hidden = self._shape.hidden
        return self._kernels.linear(x, self._weight(outputs, hidden, **options), norm=self._norm(hidden))

    def _to_stream(self, x, stream):
        hidden, kernels = self._shape.hidden, self._kernels
        weight = self._weight(hidden, x.shape[1])
        if self._shape.gemma:
            return kernels.norm(kernels.linear(x, weight), self._norm(hidden), residual=stream)
        return kernels.linear(x, weight, residual=stream)

    def _attention(self, heads, kv_heads, head_dim, rotated):
        shape, norm = self._shape, self._norm(head_dim)
        return Attention(
            heads,
            kv_heads,
            head_dim,
            head_dim**-0.5,
            window=4096 if shape.gemma else None,
            soft_cap=50.0 if shape.gemma == 2 else None,
            q_norm=norm if shape.qk_norm else None,
            k_norm=norm if shape.qk_norm else None,
            rotary=floats(8192, rotated) if rotated else None,
            v_norm=norm if shape.gemma == 4 else None,
            sinks=floats(heads) if shape.sinks else None,
        )

    def _norm(self, width):
        return Norm(floats(width), 1e-6, floats(width) if self._shape.gpt2 else None, self._shape.gpt2)

    def _matrix(self, outputs, inputs, bias=True, **options):
        return Matrix([floats(outputs, inputs)], floats(outputs) if bias and self._shape.bias else None, **options)

    def _weight(self, *sizes, **options):
        return self._kernels.pack(self._matrix(*sizes, **options))

    def _stack(self, matrix, count):
        """Packing every expert for every pass would take longer than compiling."""
        one = self._kernels.pack_experts([matrix])
        bias = None if one.bias is None else one.bias.expand(count, -1)
        return replace(one, matrix=one.matrix.expand(count, -1, -1), bias=bias)
