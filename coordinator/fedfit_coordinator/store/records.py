"""What the store hands to aggregation. Methods use these, and need no SQL for it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fedfit_core.formats.wire import Payload
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.model.tensors import Arrays


@dataclass(frozen=True)
class SharedState:
    """One version: the full model, and whatever else the method carries between rounds."""

    weights: Arrays
    extras: Arrays = field(default_factory=dict)
    repairs: Arrays = field(default_factory=dict)
    """The federation's, which never change. A method need not pass them on."""


@dataclass(frozen=True)
class Update:
    payload: Payload
    report: UpdateReport
    size: float = 0
    """The root mean square of its changes."""
    staleness: int = 0
    weight: float = 1
    """What its sums count for, once they are bounded."""
    class_numbers: list[int] | None = None
    """Of the classes that it has rows for, if they have changed since."""


class UpdateSummary(NamedTuple):
    """What a stored update says of itself."""

    size: float
    images: int
    steps: int
    rung: int
    learner: str
    id: int
