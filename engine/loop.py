"""The engine's step: schedule, launch, read, commit."""

import time

from trueodds.engine.runner import Launch, Runner
from trueodds.engine.scheduling.scheduler import Scheduler
from trueodds.engine.scheduling.sequence import Emitted


class StepLoop:
    def __init__(self, scheduler: Scheduler, runner: Runner, *, overlap: bool) -> None:
        """With `overlap`, step N + 1 is launched before step N is read, unless a row needs its token on the host."""
        self.scheduler = scheduler
        self._runner = runner
        self._overlap = overlap
        self._in_flight: Launch | None = None
        self._begun = 0.0  # When the device began the step that is read next.

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.queue.tenants or self._in_flight)

    def step(self) -> Emitted:
        if self._in_flight is None:
            self._begun = time.perf_counter()
        schedule = self.scheduler.schedule()
        launch = self._runner.launch(schedule)
        emitted = self._finish(self._in_flight) if self._in_flight else []
        if self._overlap and schedule.chunks and not any(it.sequence.steering.needs_tokens for it in schedule.draws):
            self._in_flight = launch
            return emitted
        self._in_flight = None
        return emitted + self._finish(launch)

    def reset(self) -> None:
        self._in_flight = None
        self.scheduler.reset()

    def clear_cache(self) -> None:
        self._in_flight = None
        self.scheduler.clear_cache()

    def _finish(self, launch: Launch) -> Emitted:
        scored, drawn = self._runner.collect(launch)
        emitted = self.scheduler.accept_scores(launch.schedule, scored)
        while drawn:  # Once more for each drafted token that comes true.
            events, further = self.scheduler.accept_tokens(drawn)
            emitted += events
            drawn = launch.draw(further)()
        begun, self._begun = self._begun, time.perf_counter()
        self.scheduler.learn(launch.schedule, self._begun - begun, launch.drawing)
        self.scheduler.commit(launch.schedule)
        return emitted
