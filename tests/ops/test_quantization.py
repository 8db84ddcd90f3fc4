"""int8 on the real model."""

import pytest

from benchmarks.quantization import TOPICS, compare


@pytest.mark.slow
def test_int8_stays_close_to_full_precision_on_real_text():
    divergences, _ = compare(TOPICS[:1])
    assert len(divergences) == 255
    assert 0 < divergences.mean() < 0.005
