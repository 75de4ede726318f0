"""Restore a backup, and keep forgotten whatever has been forgotten since it was made."""

import time

from sqlalchemy import Connection

from fedfit_coordinator.admin.access import erase
from fedfit_coordinator.store import batches, devices, federations
from fedfit_coordinator.store.database import Database, copy_database


def restore(backup: Database, target: Database, *, replace: bool) -> dict[str, int]:
    """Returns the rows of each table. A running coordinator then makes versions without those."""
    with target.read() as connection:
        erased, history = devices.all_erased(connection), batches.history(connection)

    def forget_again(connection: Connection) -> None:
        restored = (federations.get(connection, one) for one in federations.all_ids(connection))
        for federation in restored:
            own = [row for row in history if row.public_id == federation.public_id]
            has_erased_copy = False
            for key_hash in erased.get(federation.public_id, ()):
                if device := devices.find_by_key(connection, federation.id, key_hash):
                    erase(connection, federation, device.id, time.time())
                elif not devices.was_erased(connection, federation.id, key_hash):
                    devices.note_erased(connection, federation.id, key_hash)
                    # It may have taken over batches that are still another's in the backup.
                    has_erased_copy = True
            if own or has_erased_copy:
                batches.recall(connection, federation.id, own, drops_others=has_erased_copy)
                federations.revise(connection, federations.get(connection, federation.id))

    return copy_database(backup, target, replace=replace, then=forget_again)
