"""Check each update on arrival, and store it exactly once."""

import hashlib
import math
from collections.abc import Callable

import numpy as np

from fedfit_coordinator.leasing import own_lease, require_open
from fedfit_coordinator.methods import Update, server_half
from fedfit_coordinator.progress import tally
from fedfit_coordinator.store import devices, federations, rounds, updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.rounds import LeaseState
from fedfit_core import wire
from fedfit_core.errors import FormatError, InputError, Refusal, RefusedError
from fedfit_core.federation import FederationSpec
from fedfit_core.protocol import GRACE_SECONDS, UpdateReport
from fedfit_core.records import validating

# Far above any real change, and far enough below float32's limit that no sum overflows.
_MAX_MAGNITUDE = 1e9


class Uploads:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def size_limit(self, device: Device) -> int:
        """Room for every value of the full model, and as many again for a method's own tensors."""
        with self._database.read() as connection:
            layout = federations.get(connection, device.federation_id).spec.layout
        values = sum(math.prod(spec.shape(layout.widths)) for spec in layout.tensors.values())
        return 2 * 4 * values + wire.MAX_HEADER_BYTES

    def accept(self, device: Device, task_id: int, body: bytes) -> None:
        """Returns once the update is durable. Sending the same bytes again changes nothing.

        A lease that has run out is still honoured while its round is open.
        """
        with self._database.read() as connection:
            lease = own_lease(connection, device, task_id)
            spec = federations.get(connection, device.federation_id).spec
        try:
            update = _parse(spec, lease.rung, body)
        except InputError as error:
            with self._database.write() as connection:
                rounds.end_lease(connection, lease.id, LeaseState.REFUSED, str(error))
            raise RefusedError(Refusal.INVALID, f"the update was refused: {error}") from error

        digest, now = hashlib.sha256(body).hexdigest(), self._clock()
        with self._database.write() as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            if (stored := updates.digest_for_lease(connection, lease.id)) == digest:
                return
            if stored is not None:
                raise RefusedError(Refusal.CONFLICT, f"task {task_id} has another update already")
            round_ = rounds.get(connection, lease.round_id)
            require_open(round_)
            updates.add(connection, lease, update, digest, len(body), now)
            rounds.end_lease(connection, lease.id, LeaseState.DONE)
            devices.record_contact(connection, device, now, expected_until=now + GRACE_SECONDS)
            if tally(connection, federation, round_, now).complete:
                rounds.seal(connection, round_.id)


def _parse(spec: FederationSpec, rung: int, body: bytes) -> Update:
    payload, facts = wire.decode(body)
    with validating("its report", FormatError):
        report = UpdateReport.model_validate(facts)
    server_half(spec).check(payload, spec.ladder[rung])
    for name, values in {**payload.arrays, "loss": np.array(report.loss)}.items():
        if np.abs(values).max(initial=0) > _MAX_MAGNITUDE:
            raise FormatError(f"{name!r} holds a value beyond {_MAX_MAGNITUDE:g}")
    return Update(payload, report)
