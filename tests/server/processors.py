"""Processors that servers under test load from this file."""

import time

from trueodds.engine import Engine


class Slow:
    def __init__(self, seconds: float = 0.01):
        self.seconds = seconds

    def __call__(self, input_ids, logits):
        time.sleep(min(abs(self.seconds), 0.01))


class Fatal:
    """A processor's own fault ends only its request, so this one breaks the engine's next step instead."""

    def __call__(self, input_ids, logits):
        def step(engine):
            raise RuntimeError("The device fell off the bus.")

        Engine.step = step
