"""From one version and round to the next. The caller holds the federation's lock."""

from typing import Any

from sqlalchemy import Connection

from fedfit_coordinator.progress import current_round
from fedfit_coordinator.store import federations, leases, rounds, updates, versions
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.rounds import RoundState

KEPT_ROUNDS = 5
"""Older versions lose their weights unless pinned, and older updates their tensors."""


def add_version(
    connection: Connection,
    federation: Federation,
    state: versions.EncodedState,
    now: float,
    *,
    round: int,
    **facts: Any,
) -> Federation:
    number = federation.version + 1
    identity = {"federation_id": federation.id, "number": number, "round": round}
    versions.add(connection, state, created_at=now, **identity, **facts)
    federation = federations.change(
        connection, federation.id, version=number, rounds_completed=round
    )
    open_next_round(connection, federation, now)
    drop_old_payloads(connection, federation)
    return federation


def open_next_round(connection: Connection, federation: Federation, now: float) -> None:
    if not federation.finished:
        number = federation.rounds_completed + 1
        rounds.open_round(connection, federation.id, number, federation.version, now)


def call_off_round(connection: Connection, federation: Federation, reason: str) -> None:
    """Nothing under way will count. A replica that is aggregating the round loses its swap."""
    if round_ := current_round(connection, federation):
        rounds.move(connection, round_.id, round_.state, RoundState.VOID)
        leases.refuse(connection, updates.remove(connection, round_.id), reason)
    leases.refuse_working(connection, federation.id, reason)


def withdraw_update(connection: Connection, federation: Federation, device_id: int) -> None:
    """From the round under way, which without it may lack its quorum again."""
    round_ = current_round(connection, federation)
    if round_ and (withdrawn := updates.remove(connection, round_.id, device_id)):
        leases.refuse(connection, withdrawn, "an admin revoked the device")
        rounds.move(connection, round_.id, RoundState.SEALED, RoundState.OPEN)


def drop_old_payloads(connection: Connection, federation: Federation) -> None:
    versions.drop_states(connection, federation.id, before=federation.version - KEPT_ROUNDS)
    if old := rounds.find(connection, federation.id, federation.rounds_completed - KEPT_ROUNDS):
        updates.drop_tensors(connection, old.id)
