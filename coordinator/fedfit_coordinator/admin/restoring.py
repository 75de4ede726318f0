"""Restore a backup, and keep forgotten whatever has been forgotten since it was made."""

import time

from sqlalchemy import Connection

from fedfit_coordinator.admin.access import erase
from fedfit_coordinator.store import batches, devices, federations
from fedfit_coordinator.store.database import Database, copy_database


def restore(backup: Database, target: Database, *, replace: bool) -> dict[str, int]:
    """Returns the rows of each table. A running coordinator then makes versions without those."""
    with target.read() as connection:
        erased, forgotten = devices.all_erased(connection), batches.forgetting(connection)

    def forget_again(connection: Connection) -> None:
        restored = (federations.get(connection, one) for one in federations.all_ids(connection))
        for federation in restored:
            if rows := [row for row in forgotten if row.public_id == federation.public_id]:
                for row in rows:
                    batches.forget_again(connection, federation.id, row)
                federation = federations.revise(connection, federation)
            for key_hash in erased.get(federation.public_id, ()):
                if device := devices.find_by_key(connection, federation.id, key_hash):
                    erase(connection, federation, device.id, time.time())
                elif not devices.was_erased(connection, federation.id, key_hash):
                    devices.note_erased(connection, federation.id, key_hash)

    return copy_database(backup, target, replace=replace, then=forget_again)
