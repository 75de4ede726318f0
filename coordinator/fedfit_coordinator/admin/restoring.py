"""Restore a backup, and keep out whatever has been forgotten or revoked since it was made."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row

from fedfit_coordinator.admin.access import erase, revoke
from fedfit_coordinator.store import (
    authority,
    batches,
    devices,
    entries,
    federations,
    rounds,
    tokens,
)
from fedfit_coordinator.store.database import Database, copy_database
from fedfit_coordinator.store.records import Federation


def restore(backup: Database, target: Database, *, replace: bool) -> dict[str, int]:
    """Returns the rows of each table. A running coordinator then makes versions without those."""
    with target.read() as connection:
        erased, history = devices.all_erased(connection), batches.history(connection)
        revoked, ended = devices.all_revoked(connection), tokens.revoked_hashes(connection)
        own_authority, exposed = authority.find(connection), entries.history(connection)
        spent = devices.all_spending(connection)

    def forget_again(connection: Connection) -> None:
        now = time.time()
        if own_authority and not authority.find(connection):
            authority.add(connection, own_authority)
        for token_hash in ended:
            if token := tokens.find_by_hash(connection, token_hash):
                tokens.revoke(connection, token.id, now)
        for token_hash, epsilon in spent.items():
            if device := devices.find_by_token(connection, token_hash):
                devices.record_spending(connection, device.id, epsilon)
        for token_hash, is_set_aside in revoked.items():
            if device := devices.find_by_token(connection, token_hash):
                federation = federations.get(connection, device.federation_id)
                revoke(connection, federation, device.id, now, keep=not is_set_aside)
        restored = (federations.get(connection, one) for one in federations.all_ids(connection))
        for federation in restored:
            if federation.spec.privacy.secure_aggregation:
                _keep_sums_apart(connection, federation, exposed, now)
            own = [row for row in history if row.public_id == federation.public_id]
            has_erased_copy = False
            for key_hash in erased.get(federation.public_id, ()):
                if device := devices.find_by_key(connection, federation.id, key_hash):
                    erase(connection, federation, device.id, now)
                elif not devices.was_erased(connection, federation.id, key_hash):
                    devices.note_erased(connection, federation.id, key_hash)
                    # It may have taken over batches that are still another's in the backup.
                    has_erased_copy = True
            if own or has_erased_copy:
                batches.recall(connection, federation.id, own, drops_others=has_erased_copy)
                federations.revise(connection, federations.get(connection, federation.id))

    return copy_database(backup, target, replace=replace, then=forget_again)


def _keep_sums_apart(
    connection: Connection, federation: Federation, exposed: Sequence[Row[Any]], now: float
) -> None:
    """A group that was under way may have finished since, and must not end a second way."""
    rounds.begin_again(connection, federation, "the coordinator was restored", now)
    own = [row for row in exposed if row.public_id == federation.public_id]
    entries.recall(connection, federation.id, own)
