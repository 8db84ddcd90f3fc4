"""Seeded inputs for any back end, and a small network made of every kernel."""

import torch

from trueodds.ops.batch import Span, make_batch
from trueodds.ops.paging import StateSlots, blocks_for
from trueodds.ops.protocol import Attention, Convolution, DeltaRule, Experts, Matrix, Norm
from trueodds.ops.reference import ReferenceKernels


class Rig:
    """Two rigs give the same inputs for the same calls."""

    def __init__(self, kernels):
        self.kernels = kernels
        self._generator = torch.Generator().manual_seed(0)

    def host(self, *shape, scale=1.0):
        return torch.randn(shape, generator=self._generator) * scale

    def floats(self, *shape):
        return self.host(*shape).to(self.kernels.device)

    def integers(self, values):
        return torch.as_tensor(values, dtype=torch.int32).to(self.kernels.device)

    def matrix(self, outputs, inputs, dtype=torch.float32):
        return self.host(outputs, inputs, scale=inputs**-0.5).to(dtype)

    def norm(self, width, centered=False):
        return Norm(1 + self.floats(width) / 4, 1e-5, self.floats(width) if centered else None, centered)

    def attention(self, heads, kv_heads, head_dim, *, rotated=None, normed=False, sinks=False, **fields):
        if rotated != 0:
            angles = self.floats(1024, (rotated or head_dim) // 2)
            fields["rotary"] = torch.cat([angles.cos(), angles.sin()], 1)
        if normed:
            fields |= {name: self.norm(head_dim) for name in ("q_norm", "k_norm", "v_norm")}
        if sinks:
            fields["sinks"] = self.floats(heads) * 2
        return Attention(heads, kv_heads, head_dim, head_dim**-0.5, **fields)

    def experts(self, count, top_k, width, inner, *, bias=False, activation="silu", quantization=None, **fields):
        def stack(parts, outputs, inputs, **options):
            matrices = [
                Matrix(
                    [self.matrix(outputs, inputs, torch.bfloat16) for _ in range(parts)],
                    self.host(parts * outputs) if bias else None,
                    quantization=quantization,
                    **options,
                )
                for _ in range(count)
            ]
            return self.kernels.pack_experts(matrices)

        router = self.kernels.pack(Matrix([self.matrix(count, width)], self.host(count) if bias else None))
        up, down = stack(2, inner, width, activation=activation, gated=True), stack(1, width, inner)
        return Experts(router, up, down, top_k, **fields)

    def convolution(self, taps, channels, bias=False, silu=False):
        return Convolution(self.floats(taps, channels) / 2, self.floats(channels) if bias else None, silu)

    def delta_rule(self, key_heads, value_heads, key_dim, value_dim):
        rates, biases = self.floats(2, value_heads)
        return DeltaRule(key_heads, value_heads, key_dim, value_dim, rates - 1, biases, self.norm(value_dim))

    def states(self, mixer, slots=8):
        """Full of NaN, as a slot may be before it is saved to."""
        return self.kernels.allocate_states(slots, mixer.state_floats).fill_(torch.nan)

    def recurrent_batch(self, *spans):
        """Each is (row, start, length, the slot to load, {position: the slot to save to})."""
        slots, own = [StateSlots(*span[3:]) for span in spans], [Span(*span[:3]) for span in spans]
        table = self.integers([[0]] * (len(spans) + 4))
        return make_batch([0] * sum(span.length for span in own), own, [0] * len(own), table, slots)

    def whole_spans(self, *lengths):
        return self.recurrent_batch(*((row, 0, length, 0, {}) for row, length in enumerate(lengths))).tokens

    def block_table(self, rows, length):
        """Scattered blocks. As in the engine, block 0 and a last row belong to no sequence."""
        blocks = 1 + torch.randperm(rows * blocks_for(length), generator=self._generator).view(rows, -1)
        return self.integers(torch.cat([blocks, torch.zeros_like(blocks[:1])]))


def assert_matches_reference(kernels, compute):
    """`compute(rig)` gives a tensor, or a list of them."""
    expected = compute(Rig(ReferenceKernels(torch.device("cpu"))))
    torch.testing.assert_close(compute(Rig(kernels)), expected, rtol=2e-5, atol=2e-5, check_device=False)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.cpu().view(torch.int32), expected.cpu().view(torch.int32))


class Network:
    """One layer, for `rows` sequences of up to `length` fixed tokens."""

    WIDTH, VOCABULARY = 40, 70

    def __init__(self, kernels, rows, length, dtype=torch.bfloat16, quantization=None, **attention):
        rig, self._kernels = Rig(kernels), kernels
        self._attention = rig.attention(6, 2, 16, **attention)
        self._norm = rig.norm(self.WIDTH)
        self._table = kernels.pack(Matrix([rig.host(self.VOCABULARY, self.WIDTH).to(dtype)], quantization=quantization))
        self._qkv = kernels.pack(Matrix([rig.matrix(160, self.WIDTH, dtype)], rig.host(160), quantization=quantization))
        self._wide = kernels.pack(
            Matrix(
                [rig.matrix(50, 96, dtype) for _ in range(2)], activation="silu", gated=True, quantization=quantization
            )
        )
        self._out = kernels.pack(Matrix([rig.matrix(self.WIDTH, 50, dtype)], quantization=quantization))
        self._ids = (rig.host(length, rows).T.abs() * 1000).long() % self.VOCABULARY
        self.block_table = rig.block_table(rows, length)
        self._pool = kernels.allocate_kv([self._attention], self.block_table.numel())

    def batch(self, *spans, outputs=None):
        spans = [Span(*span) for span in spans]
        ids = [token for row, start, length in spans for token in self._ids[row, start : start + length].tolist()]
        return make_batch(ids, spans, outputs or [span.length for span in spans], self.block_table)

    def forward(self, batch):
        kernels = self._kernels
        x = kernels.embed(batch.token_ids, self._table)
        qkv = kernels.linear(x, self._qkv, norm=self._norm)
        queries = kernels.store_kv(qkv, self._attention, self._pool, 0, batch.tokens)
        queries, x = kernels.take(queries, batch.output_index), kernels.take(x, batch.output_index)
        attended = kernels.attend(queries, self._attention, self._pool, 0, batch.outputs)
        return kernels.norm(kernels.linear(kernels.linear(attended, self._wide), self._out, residual=x), self._norm)

    def logits(self, *spans):
        return self._kernels.logits(self.forward(self.batch(*spans)), self._table).clone()
