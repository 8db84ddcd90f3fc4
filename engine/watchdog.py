"""Notices a step that never ends, such as one inside a logits processor that hangs."""

import asyncio
import faulthandler
import logging
import sys
import time
import traceback

from trueodds.sampling.processors.chain import processor_running_in

logger = logging.getLogger("trueodds.engine")

# Time is counted in looks, so that a process which was suspended in mid-step is not taken for hung.
_LOOKS = 10
_STDERR = 2


class StepHung(Exception):
    pass


class Watchdog:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._step: object | None = None
        self._rearm_at = 0.0

    def step_begins(self) -> None:
        """On the engine's thread, like `rest`."""
        self._step = object()
        if (now := time.monotonic()) >= self._rearm_at:
            # Code that hangs with the GIL stops `watch` too. This timer needs none: it prints the stacks, and exits.
            faulthandler.dump_traceback_later(3 * self._seconds + 10, exit=True, file=_STDERR)
            self._rearm_at = now + self._seconds

    def rest(self) -> None:
        self._step, self._rearm_at = None, 0
        faulthandler.cancel_dump_traceback_later()

    async def watch(self, thread_id: int) -> StepHung:
        """Returns when a step of that thread has hung, and logs where."""
        seen, looks = None, 0
        while looks < _LOOKS:
            await asyncio.sleep(self._seconds / _LOOKS)
            step = self._step
            seen, looks = step, looks + 1 if step is seen and step is not None else 0
        frame = sys._current_frames()[thread_id]
        name = processor_running_in(frame)
        culprit = "" if name is None else f", in the logits processor {name!r}"
        hung = StepHung(f"A step has run for over {self._seconds:g} s{culprit}.")
        logger.error("%s Its stack:\n%s", hung, "".join(traceback.format_stack(frame)).rstrip())
        faulthandler.cancel_dump_traceback_later()
        return hung
