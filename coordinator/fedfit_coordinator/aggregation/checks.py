"""Checks of an update on arrival, and of a round's result."""

import math
from typing import NamedTuple

import numpy as np

from fedfit_coordinator.store.records import SharedState
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import UpdateReport
from fedfit_core.model.blueprint import Layout
from fedfit_core.model.tensors import MAX_MAGNITUDE, WEIGHT
from fedfit_core.support.errors import Refusal, RefusedError


class Aggregate(NamedTuple):
    state: SharedState
    clipped: int
    rungs: list[int]
    """Of the updates that were not left out."""
    flaw: str | None
    """Why the result was thrown away. The state is then the round's base."""


def require_roster(spec: FederationSpec, report: UpdateReport) -> None:
    if report.roster_id != spec.roster_id:
        raise RefusedError(Refusal.ROUND_CLOSED, "an admin changed the classes")


def change_size(layout: Layout, payload: Payload) -> float:
    """The root mean square of the changes to trained values. It compares across model sizes."""
    changes = [array for name, array in payload.arrays.items() if _is_trained(layout, name)]
    squares = sum(float(np.vdot(array, array)) for array in changes)
    return math.sqrt(squares / max(1, sum(array.size for array in changes)))


def _is_trained(layout: Layout, name: str) -> bool:
    return name in layout.tensors and layout.tensors[name].kind == WEIGHT


def checked_result(
    layout: Layout, state: SharedState, base: SharedState, clipped: int, rungs: list[int]
) -> Aggregate:
    # As it will be stored, so that the replica which made it goes on from the same numbers.
    weights, extras = (
        {name: np.asarray(array, np.float32, order="C") for name, array in part.items()}
        for part in (state.weights, state.extras)
    )
    for name, array in weights.items():
        if layout.tensors[name].role == "variance":
            # A stale change can take a variance below zero. It then stays as it was.
            weights[name] = np.where(array < 0, base.weights[name], array)
    for name, array in (*weights.items(), *extras.items()):
        if not -MAX_MAGNITUDE <= array.min(initial=0) <= array.max(initial=0) <= MAX_MAGNITUDE:
            flaw = f"{name!r} came out as NaN, or beyond {MAX_MAGNITUDE:g}"
            return Aggregate(base, clipped, rungs, flaw)
    return Aggregate(SharedState(weights, extras, base.repairs), clipped, rungs, None)
