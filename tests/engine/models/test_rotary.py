"""The rotary table, whose powers, sines and cosines are our own."""

import numpy as np
from transformers import LlamaConfig

from trueodds.engine.models.tuned.rotary import rotary_table


def test_it_is_right_to_the_last_bit_of_fp32_at_any_position():
    config = LlamaConfig(rope_parameters={"rope_type": "default", "rope_theta": 500_000.0})
    frequencies = 1 / (500_000.0 ** (np.arange(0, 16, 2) / 16)).astype(np.float32)
    angles = np.outer(np.arange(2**17, dtype=np.float32), frequencies).astype(np.float64)
    expected = np.hstack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(rotary_table(config, None, 16, 2**17), expected, rtol=2**-24, atol=1e-13)
