"""The engine's step: schedule, launch, draw, read, commit."""

import time

import numpy as np

from trueodds.engine.runner import Launch, Runner
from trueodds.engine.scheduling.emitted import Emitted
from trueodds.engine.scheduling.scheduler import Scheduler


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlap: bool) -> None:
        """With `overlap`, the forward pass of step N + 1 is launched before step N is read."""
        self.scheduler = scheduler
        self._runner = runner
        self._overlap = overlap
        self._in_flight: Launch | None = None
        self._emitted = Emitted()  # What the next call of `step` returns.
        self._begun = 0.0  # When the device began the step that is read next.

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.queue.tenants or self._in_flight or self._emitted.parts)

    def step(self) -> Emitted:
        if self._in_flight is None:
            self._begun = time.perf_counter()
        schedule = self.scheduler.schedule()
        self._emitted.begun, self._emitted.admitted = time.monotonic(), [it.id for it in schedule.admitted]
        launch = self._runner.launch(schedule)
        self._land()
        # Masks and processors need the last step's tokens, so they are computed while the forward pass runs.
        self._runner.draw(launch)
        self._in_flight = launch
        if not (self._overlap and schedule.work.tokens):
            self._land()
        emitted, self._emitted = self._emitted, Emitted()
        return emitted

    def reset(self) -> None:
        self._in_flight, self._emitted = None, Emitted()
        self.scheduler.reset()

    def clear_cache(self) -> None:
        self._land()  # Its processors have run, and must not run twice for one token.
        self.scheduler.clear_cache()

    def _land(self) -> None:
        """Reads and commits the step in flight, if there is one."""
        if (launch := self._in_flight) is None:
            return
        scheduler, schedule, self._in_flight = self.scheduler, launch.schedule, None
        scored, samples, drawn = self._runner.collect(launch)
        begun, self._begun = self._begun, time.perf_counter()
        scheduler.learn(schedule, self._begun - begun, launch.drawing)
        plain, others = scheduler.accept_decodes(schedule.decodes, samples)
        self._emitted.parts += scheduler.accept_scores(schedule, scored), plain
        if launch.vectors is not None:
            self._emitted.parts.append(scheduler.accept_vectors(schedule, launch.vectors.wait().view(np.float32)))
        drawn = others + drawn
        while drawn:  # Once more for each drafted token that comes true.
            events, further = scheduler.accept_tokens(drawn)
            self._emitted.parts.append(events)
            drawn = self._runner.draw_drafted(launch, further) if further else []
        scheduler.commit([*(draw for draw, _ in others), *schedule.draws], schedule.ending)
