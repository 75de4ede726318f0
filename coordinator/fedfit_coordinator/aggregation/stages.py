"""From a sealed round's stored updates to the next version. It gives the same result each time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.aggregation.bounds import Bounds, agreeing_on, robust_changes
from fedfit_coordinator.aggregation.checks import flaw_in, with_positive_variances
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store import updates
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_coordinator.store.rounds import Round

# A round with fewer updates than this borrows earlier ones to learn what is usual.
_LEAST_FOR_A_MEDIAN = 20


class Aggregate(NamedTuple):
    state: SharedState
    clipped: int
    rungs: list[int]
    """Of the updates that were not left out."""
    flaw: str | None
    """Why the result was thrown away. The state is then the round's base."""


def aggregate(
    connection: Connection, federation: Federation, round_: Round, base: SharedState
) -> Aggregate:
    """Each update was checked on checked. It is bounded here, and the method sums and steps."""
    layout, policy = federation.spec.layout, federation.policy
    count = updates.count_in(connection, round_.id)
    recent = updates.recent(connection, round_, max(count, _LEAST_FOR_A_MEDIAN))
    bounds = Bounds(layout, policy, recent, count, base.weights)
    shares = [bounds.share_kept(one.size, one.steps) for one in recent[:count]]
    clipped = sum(share < 1 for share in shares)
    rungs = [one.rung for one, share in zip(recent, shares, strict=False) if share]

    def bounded(tensor: str | None = None) -> Iterator[Update]:
        stored = updates.stream(connection, round_.id, tensor)
        return map(bounds.applied_to, filter(bounds.admits, stored))

    inputs = bounded()
    with np.errstate(all="ignore"):
        if policy.average != "mean":
            trim = policy.trim if policy.average == "trimmed" else 0.5
            changes = robust_changes(
                layout, trim, lambda name: (update.payload for update in bounded(name))
            )
            inputs = agreeing_on(layout, changes, inputs)
        state = _as_stored(server_half(federation.spec).aggregate(base, inputs))
    state = with_positive_variances(layout, state, base)
    flaw = flaw_in(state)
    return Aggregate(base if flaw else replace(state, repairs=base.repairs), clipped, rungs, flaw)


def _as_stored(state: SharedState) -> SharedState:
    """So that the replica which made it goes on from the same numbers as one that reads it."""
    weights, extras = (
        {name: np.asarray(array, np.float32, order="C") for name, array in part.items()}
        for part in (state.weights, state.extras)
    )
    return SharedState(weights, extras)
