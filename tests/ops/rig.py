"""Seeded inputs for any back end, and a small network made of every kernel."""

import torch

from trueodds.ops.batch import Span, make_batch
from trueodds.ops.paging import blocks_for
from trueodds.ops.protocol import Attention, Matrix, Norm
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

    def attention(self, heads, kv_heads, head_dim, *, rotated=None, normed=False, **fields):
        if rotated != 0:
            angles = self.floats(1024, (rotated or head_dim) // 2)
            fields["rotary"] = torch.cat([angles.cos(), angles.sin()], 1)
        if normed:
            fields |= {"q_norm": self.norm(head_dim), "k_norm": self.norm(head_dim)}
        return Attention(heads, kv_heads, head_dim, head_dim**-0.5, **fields)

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
