"""The scheduler's choices: who goes next, with how many tokens, and who is preempted."""

from collections.abc import Sequence as Items

from trueodds.engine.scheduling.sequence import Sequence


class Policy:
    """First come, first served. A policy affects timing only, never which tokens are generated."""

    def next_to_admit(self, waiting: Items[Sequence]) -> Sequence:
        """`waiting` has the preempted sequences, and then the new ones as they arrived."""
        return waiting[0]

    def token_share(self, sequence: Sequence, budget: int, behind: int) -> int:
        """How much of the step's `budget` it may take, from 1 to what leaves a token for each one `behind` it."""
        return budget - behind

    def next_to_preempt(self, behind: Items[Sequence]) -> Sequence:
        """One of those that were admitted after the sequence that needs blocks. They are listed oldest first."""
        return behind[-1]
