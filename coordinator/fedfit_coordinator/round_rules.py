"""When a round closes and which sizes count as trained, as pure functions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# After this many rounds a size is worth serving, however far ahead the smaller ones are.
_ENOUGH_ROUNDS = 10


@dataclass(frozen=True)
class Tally:
    """An open round at one moment."""

    updates: int
    working: int
    """Devices that hold a lease with time left."""
    expected: int
    """Devices that are about to ask for one."""
    wanted: int | None
    quorum: int
    seconds_left: float | None
    """None until the first lease starts the clock."""

    @property
    def target(self) -> int:
        """The number of updates that closes the round before its deadline."""
        return self.wanted or max(self.quorum, self.updates + self.working + self.expected)

    @property
    def overdue(self) -> bool:
        return self.seconds_left is not None and self.seconds_left <= 0

    @property
    def complete(self) -> bool:
        return self.updates >= (self.quorum if self.overdue else self.target)

    @property
    def free_places(self) -> float:
        return math.inf if self.wanted is None else self.wanted - self.updates - self.working

    @property
    def closing_soon(self) -> bool:
        return self.complete or self.updates + self.working + self.expected >= self.target

    def describe(self) -> str:
        if self.seconds_left is None:
            return "waits for its first device"
        text = f"has {self.updates} of {self.target} updates"
        if self.working:
            text += f", {self.working} in training"
        if not self.closing_soon:
            text += "; it needs more devices"
        if self.seconds_left > 0 and self.updates >= self.quorum:
            text += f"; it closes anyway in {math.ceil(self.seconds_left)} s"
        return text


def count_trained(before: Sequence[int], rungs: Iterable[int]) -> list[int]:
    """Add a round to the largest rung that an update came from, and to all inside it."""
    largest = min(rungs)
    return [rounds + (rung >= largest) for rung, rounds in enumerate(before)]


def largest_trained(rounds_trained: Sequence[int], at_most: int) -> int | None:
    """The largest rung, from `at_most` down, that has had a fair share of the training.

    A size whose extra channels are still near their random start is worse than a smaller one.
    """
    needed = max(1, min(_ENOUGH_ROUNDS, math.ceil(rounds_trained[-1] / 2)))
    rungs = range(at_most, len(rounds_trained))
    return next((rung for rung in rungs if rounds_trained[rung] >= needed), None)
