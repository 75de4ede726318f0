"""How a coordinator runs a federation's rounds. Devices need none of it to train."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from fedfit_core.records import StrictRecord


class PolicyChange(StrictRecord):
    """What an admin may change at any time. In a request, a key left out keeps its value."""

    rounds: int | None = Field(default=None, ge=1, le=10**9, description="By default, no end")
    updates_per_round: int | None = Field(
        default=None, ge=1, le=10**6, description="By default, one from every device that is there"
    )
    quorum: int = Field(default=1, ge=1, le=10**6, description="Fewest updates that close a round")
    deadline_seconds: float = Field(default=300, gt=0, le=30 * 86_400)
    over_selection: float = Field(
        default=0, ge=0, le=100, description="Spare places, as a share of updates_per_round"
    )
    max_staleness: int = Field(default=10, ge=1, le=1000, description="In asynchronous rounds")
    clip: float = Field(
        default=5, ge=0, description="Largest change, in times the median one; 0 is no limit"
    )
    discard: float = Field(
        default=0, ge=0, description="A change past this many times the median one is left out"
    )
    max_weight: float = Field(
        default=5, ge=0, description="Most images counted, in times the median; 0 is no limit"
    )
    average: Literal["mean", "trimmed", "median"] = "mean"
    trim: float = Field(default=0.2, gt=0, lt=0.5, description="The share dropped at each end")


class Policy(PolicyChange):
    asynchronous: bool = Field(default=False, description="A late update counts in a later round")

    @model_validator(mode="after")
    def _can_close_a_round(self) -> Self:
        if self.updates_per_round is None:
            if self.asynchronous or self.over_selection:
                raise ValueError("asynchronous and over_selection need updates_per_round")
        elif self.quorum > self.updates_per_round:
            raise ValueError("the quorum cannot be above updates_per_round")
        if any(0 < factor < 1 for factor in (self.clip, self.discard, self.max_weight)):
            raise ValueError("clip, discard and max_weight are 0, or at least 1")
        return self

    @property
    def places(self) -> int | None:
        """How many devices may work at once."""
        wanted = self.updates_per_round
        return wanted and math.ceil(round(wanted * (1 + self.over_selection), 6))
