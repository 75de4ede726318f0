"""From a sealed round's stored updates to the next version. It gives the same result each time."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.aggregation.bounds import Bounds, agreeing_on, robust_changes
from fedfit_coordinator.aggregation.checks import flaw_in, with_positive_variances
from fedfit_coordinator.aggregation.group_sums import as_updates
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.store import groups, updates
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.records import SharedState, Update, UpdateSummary
from fedfit_coordinator.store.rounds import Round
from fedfit_core.methods import method_named
from fedfit_core.model.layout import Layout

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
    """Each update was checked on arrival. It is bounded here, and the method sums and steps."""
    if federation.spec.privacy.secure_aggregation:
        return _aggregate_groups(connection, federation, round_, base)
    if method_named(federation.spec.method).keeps_updates:
        return aggregate_standing(connection, federation, base)
    ids = updates.ids_in(connection, round_.id)
    recent = updates.recent(connection, round_, max(len(ids), _LEAST_FOR_A_MEDIAN))
    return _combine(connection, federation, base, ids, recent)


def aggregate_standing(
    connection: Connection, federation: Federation, base: SharedState
) -> Aggregate:
    """From every device's latest update. Nothing else enters, so removing one is exact."""
    standing = updates.standing(connection, federation.id)
    return _combine(connection, federation, base, standing.keys(), list(standing.values()))


def _aggregate_groups(
    connection: Connection, federation: Federation, round_: Round, base: SharedState
) -> Aggregate:
    """No single update is there to bound. A method that keeps updates gets every sum so far."""
    spec, rungs = federation.spec, list[int]()
    half, is_kept = server_half(spec), method_named(spec.method).keeps_updates

    def sums() -> Iterator[Update]:
        for stored in groups.totals(connection, federation.id, round_.id, with_earlier=is_kept):
            for rung, update in as_updates(spec, *stored):
                if carried := half.carried_update(update):
                    rungs.append(rung)
                    yield carried

    with np.errstate(all="ignore"):
        state = half.aggregate(base, sums())
    return _checked(spec.layout, state, base, 0, rungs)


def _combine(
    connection: Connection,
    federation: Federation,
    base: SharedState,
    ids: Collection[int],
    recent: Sequence[UpdateSummary],
) -> Aggregate:
    """`recent` begins with the updates of `ids`."""
    layout, policy, own = federation.spec.layout, federation.policy, recent[: len(ids)]
    half = server_half(federation.spec)
    has_sums = (settings := half.settings).has_sums

    def is_sums(steps: int) -> bool:
        return has_sums and not steps

    @cache
    def bounds(of_sums: bool) -> Bounds:
        """Features and changes of weights are on different scales."""
        alike = [one for one in own if is_sums(one.steps) == of_sums]
        if of_sums:
            return Bounds(layout, policy, alike, len(alike), base.weights, math.inf)
        earlier = [one for one in recent[len(own) :] if not is_sums(one.steps)]
        return Bounds(layout, policy, alike + earlier, len(alike), base.weights)

    shares = [bounds(is_sums(one.steps)).share_kept(one.size, one.steps) for one in own]
    clipped = sum(share < 1 for share in shares)
    rungs = [one.rung for one, share in zip(own, shares, strict=True) if share]

    def bounded(tensor: str | None = None) -> Iterator[Update]:
        def within_bounds(update: Update) -> Update | None:
            limits = bounds(is_sums(update.report.steps))
            return limits.applied_to(update) if limits.admits(update) else None

        carried = filter(None, map(half.carried_update, updates.stream(connection, ids, tensor)))
        return filter(None, map(within_bounds, carried))

    inputs = bounded()
    with np.errstate(all="ignore"):
        if policy.average != "mean":
            trim = policy.trim if policy.average == "trimmed" else 0.5
            changes = robust_changes(
                layout,
                trim,
                lambda name: (update.payload for update in bounded(name)),
                sparse=settings.upload_fraction < 1,
            )
            inputs = agreeing_on(layout, changes, inputs)
        return _checked(layout, half.aggregate(base, inputs), base, clipped, rungs)


def _checked(
    layout: Layout, state: SharedState, base: SharedState, clipped: int, rungs: list[int]
) -> Aggregate:
    state = with_positive_variances(layout, _as_stored(state), base)
    flaw = flaw_in(state)
    return Aggregate(base if flaw else replace(state, repairs=base.repairs), clipped, rungs, flaw)


def _as_stored(state: SharedState) -> SharedState:
    """So that the replica which made it goes on from the same numbers as one that reads it."""
    weights, extras = (
        {name: np.asarray(array, np.float32, order="C") for name, array in part.items()}
        for part in (state.weights, state.extras)
    )
    return SharedState(weights, extras)
