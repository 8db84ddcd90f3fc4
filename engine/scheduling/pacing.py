"""Predicts how long a step's work will take, so that a step can be sized by time."""

import math
from dataclasses import dataclass

# The yardstick is a decode step of so many short sequences. It suits any model on any machine.
YARDSTICK_ROWS, _YARDSTICK_DEPTH = 16, 100
# Each as a multiple of the yardstick, and as the least in seconds: nobody would notice a shorter one.
_TURN, _LEAST_TURN = 1.2, 0.03
_STEP, _LEAST_STEP = 10, 0.4
_LEARNING_RATE = 0.3
_FIRST_STEPS = 32  # They correct the first guess.
# After those the yardstick is slow to move, so that when other work slows the cores, turns shrink and gaps do not grow.
_DOUBLING_SECONDS = 120
_MOST_SURPRISE = math.log(2)  # A page fault or a neighbour's burst must not undo what was learnt.


@dataclass(slots=True)
class Work:
    """What the model's time in a step depends on. As a price list, it has the seconds for one of each."""

    steps: float = 1  # The weights are read once.
    tokens: float = 0
    logits: float = 0  # Rows of them.
    pairs: float = 0  # Of a query and a key.
    context: float = 0  # Positions whose KV is read.

    def terms(self, prices: "Work") -> tuple[float, ...]:
        return (
            self.steps * prices.steps,
            self.tokens * prices.tokens,
            self.logits * prices.logits,
            self.pairs * prices.pairs,
            self.context * prices.context,
        )


class Pacer:
    def __init__(self, prices: Work) -> None:
        """`prices` are a first guess."""
        self.prices = prices
        self._steps, self._yardstick = 0, self._predicted_yardstick()
        self.enabled = False  # Otherwise only the token budget ends a step, so the steps do not depend on the clock.

    @property
    def turn_seconds(self) -> float:
        """The work that may share a step with someone who waits for each token."""
        return self._limit(_TURN, _LEAST_TURN)

    @property
    def step_seconds(self) -> float:
        """The work of any step, which is as long as a new request waits to be noticed."""
        return self._limit(_STEP, _LEAST_STEP)

    def seconds(self, work: Work) -> float:
        return sum(work.terms(self.prices))

    def decode_seconds(self, rows: int, positions: int) -> float:
        """What so many decoding sequences, of so many `positions` together, add to a step."""
        prices = self.prices
        return rows * (prices.tokens + prices.logits) + positions * (prices.pairs + prices.context)

    def tokens_within(self, seconds: float, depth: int, *, scored: bool) -> float:
        """Of one sequence, from position `depth` on."""
        if seconds == math.inf:
            return seconds
        prices = self.prices
        first = prices.tokens + prices.logits * scored + prices.pairs * depth
        seconds = max(0.0, seconds - prices.context * depth)
        # A quadratic's root, since each token costs more than the last.
        return 2 * seconds / (first + math.sqrt(first**2 + 2 * prices.pairs * seconds))

    def learn(self, work: Work, seconds: float) -> None:
        """Moves each price by its part in the step's time, so that the same step would be predicted better."""
        terms = work.terms(self.prices)
        predicted = sum(terms)
        surprise = max(-_MOST_SURPRISE, min(_MOST_SURPRISE, math.log(seconds / predicted)))
        rate = _LEARNING_RATE * surprise * predicted / sum(term * term for term in terms)
        self.prices = Work(*Work(*(math.exp(rate * term) for term in terms)).terms(self.prices))
        self._steps += 1
        factor = 2 ** min(1, seconds / _DOUBLING_SECONDS) if self._steps > _FIRST_STEPS else math.inf
        self._yardstick = max(self._yardstick / factor, min(self._yardstick * factor, self._predicted_yardstick()))

    def _predicted_yardstick(self) -> float:
        return self.prices.steps + self.decode_seconds(YARDSTICK_ROWS, YARDSTICK_ROWS * _YARDSTICK_DEPTH)

    def _limit(self, yardsticks: float, least: float) -> float:
        return max(least, yardsticks * self._yardstick) if self.enabled else math.inf
