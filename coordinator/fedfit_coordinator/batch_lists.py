"""Tell a device which of its batches are kept, and take back those that it withdraws."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Row

from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.rounds.settling import Settling
from fedfit_coordinator.store import batches, entries, federations
from fedfit_coordinator.store.batches import State
from fedfit_coordinator.store.operations import Operations
from fedfit_coordinator.store.records import Device, Federation
from fedfit_core.messages.batches import BatchList, BatchSync, ListedBatch, Standing
from fedfit_core.messages.entries import EntryList, EntrySync
from fedfit_core.support.wording import amount


@dataclass
class BatchLists(Operations):
    _settling: Settling

    def sync(self, device: Device, request: BatchSync) -> BatchList:
        with self._database.read() as connection:
            forgets = request.forgets_earlier and batches.has_retired(connection, device.id)
        if request.withdrawals or request.claims or forgets:
            with self._changing(device.federation_id) as (connection, federation, _):
                batches.claim(connection, device, request.family, request.claims)
                batches.withdraw(connection, device, request.family, request.withdrawals)
                if forgets:
                    batches.withdraw_retired(connection, device.id)
                federations.revise(connection, federation)
            self._settling.settle(device.federation_id)
        with self._reading(device.federation_id) as (connection, federation):
            stamp = learner_of(federation.spec).kept_digest(connection, device) or ""
            if stamp == request.stamp:
                return BatchList(stamp=stamp, batches=None)
            rows = batches.of_family(connection, device, request.family)
            return BatchList(
                stamp=stamp,
                batches=tuple(_listed(row, device) for row in rows),
                set_aside=_why_aside(connection, federation, device),
            )

    def sync_entries(self, device: Device, request: EntrySync) -> EntryList:
        with self._changing(device.federation_id, durable=False) as (connection, federation, _):
            return entries.sync(connection, federation.id, request)


def _listed(row: Row[Any], device: Device) -> ListedBatch:
    if (row.device_id or 0) > device.id:
        standing = Standing.ELSEWHERE
    elif row.state != State.LIVE:
        standing = Standing.WITHDRAWN
    elif row.device_id != device.id:
        standing = Standing.CLAIMABLE
    else:
        standing = Standing.COUNTS if row.counts else Standing.KEPT
    return ListedBatch.model_validate(row._asdict() | {"standing": standing})


def _why_aside(connection: Connection, federation: Federation, device: Device) -> str | None:
    if found := batches.contradictions(connection, federation.spec, [device.id]):
        return found[device.id]
    own = batches.of_device(connection, device.id)
    if images := sum(row.images for row in own if row.rolled_back and row.state == State.LIVE):
        return f"an admin has gone back to a version without {amount(images, 'image')} of its own"
    return None
