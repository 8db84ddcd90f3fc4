"""Runs quantized weights, adapters and encoders with AVX-512's tiles and VNNI's unsigned products, in portable code.

usage: python -m tests.ops.sixteen_lanes, with a NUMBA_CACHE_DIR of its own
"""

import sys

import pytest

from trueodds.ops.cpu import target

if __name__ == "__main__":
    # Before any kernel's module reads them.
    target.LANES, target.REGISTERS, target.IS_AMD, target.FEATURES = 16, 32, False, frozenset()
    from trueodds.ops.cpu import products

    def unsigned_by_signed(builder, sums, weights, x):
        for shift in range(0, 32, 8):
            tops = [builder.shl(it, products.WORDS([shift] * 16)) for it in (weights, x)]
            down = products.WORDS([24] * 16)
            sums = builder.add(sums, builder.mul(builder.lshr(tops[0], down), builder.ashr(tops[1], down)))
        return sums

    products.INT8 = products.INT8._replace(add=unsigned_by_signed, unsigned=True)
    files = (
        "tests/ops/test_quantized.py",
        "tests/ops/test_adapters.py",
        "tests/engine/test_recorded_bits.py::test_of_encoders",
    )
    sys.exit(pytest.main(["-q", *files, "-k", "(not its_width or Q4_K or Q8_0) and not triton"]))
