"""What the shared suite does not reach: 16-bit tiles, split contexts, many tiles, and offsets past 32 bits."""

import pytest
import torch

from tests.gpu.device import DEVICE, sized
from tests.ops.rig import Rig
from tests.ops.test_kernels import attend, paged
from trueodds.ops.cuda.kernels import CudaKernels
from trueodds.ops.paging import BLOCK_SIZE
from trueodds.ops.protocol import Matrix
from trueodds.ops.reference import ReferenceKernels

pytestmark = pytest.mark.slow


class NarrowRig(Rig):
    """Its activations have the kernels' dtype."""

    def floats(self, *shape):
        return super().floats(*shape).to(self.kernels.dtype)

    def attention(self, *shape, **fields):
        return Rig(self.kernels).attention(*shape, **fields)


def assert_within_rounding(compute, dtype, exact=False):
    expected, rounding = compute(NarrowRig(ReferenceKernels(DEVICE, dtype))), 4 * torch.finfo(dtype).eps
    found = compute(NarrowRig(CudaKernels(DEVICE, dtype, exact=exact)))
    torch.testing.assert_close(found, expected, rtol=rounding, atol=rounding)


@pytest.mark.parametrize(
    ("dtype", "exact", "shape", "fields"),
    [
        (torch.bfloat16, False, (3, 1, 64), {}),
        (torch.bfloat16, True, (4, 1, 128), {"window": 70}),
        (torch.float16, False, (1, 1, 96), {"rotated": 48, "window": 70}),
        (torch.float16, False, (2, 1, 256), {"soft_cap": 5.0}),
    ],
    ids=str,
)
def test_attention_over_many_tiles_of_keys(dtype, exact, shape, fields):
    (rows, length), (heads, kv_heads, head_dim) = sized((2, 135), (24, 1000)), shape

    def compute(rig):
        attention = rig.attention(heads * sized(1, 8), kv_heads * sized(1, 8), head_dim, **fields)
        cache = paged(rig, attention, rows, length + 2)
        ends = [length // (1 + 3 * row) for row in range(rows)]
        prefill = attend(rig, *cache, *[(row, 0, end) for row, end in enumerate(ends)])
        decode = attend(rig, *cache, *[(row, end, 1) for row, end in enumerate(ends)])
        return [prefill, decode, attend(rig, *cache, (0, length + 1, 1))]

    assert_within_rounding(compute, dtype, exact)


def test_more_spans_than_one_search_takes():
    def compute(rig):
        return attend(rig, *paged(rig, rig.attention(1, 1, 16), 258, 1), *[(row, 0, 1) for row in range(258)])

    assert_within_rounding(compute, torch.float16)


def test_blocks_beyond_two_billion_elements():
    """Only the blocks in use are touched, so on the CPU the pool takes no memory."""

    def compute(rig):
        attention = rig.attention(2, 1, 64)
        far = 2**31 // (2 * BLOCK_SIZE * 64) if isinstance(rig.kernels, CudaKernels) else 0
        pool = rig.kernels.allocate_kv([rig.attention(1, 1, 2), attention], far + 3)
        table = rig.integers([[far + 1], [far + 2]])
        prefill = attend(rig, attention, pool, table, (0, 0, 5))
        pool.copy_blocks([(far + 1, far + 2)])
        return [prefill, attend(rig, attention, pool, table, (1, 5, 1))]

    assert_within_rounding(compute, torch.float16)


@pytest.mark.parametrize(("tokens", "outputs", "depth"), sized([(1100, 70, 70)], [(1100, 70, 70), (300, 16400, 2048)]))
def test_the_matmul_covers_more_than_one_band_of_tiles(tokens, outputs, depth):
    def compute(rig):
        return rig.kernels.logits(rig.floats(tokens, depth), rig.kernels.pack(Matrix([rig.matrix(outputs, depth)])))

    assert_within_rounding(compute, torch.float16)
