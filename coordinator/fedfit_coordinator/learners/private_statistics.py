"""Statistics under differential privacy: one noisy sum for each class, which serves every rung."""

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.learners.base import BackboneOf
from fedfit_coordinator.learners.statistics import KeptStatistics
from fedfit_coordinator.store import devices
from fedfit_coordinator.store.leases import Lease
from fedfit_coordinator.store.rounds import Round
from fedfit_coordinator.store.updates import CheckedUpdate
from fedfit_core.formats.wire import TensorForm
from fedfit_core.methods.directions import CLASS_SUMS, noisy_forms
from fedfit_core.model.class_rows import ClassRows
from fedfit_core.model.tensors import Arrays, Widths


class PrivateStatistics(KeptStatistics):
    def task_backbones(self, rung: int) -> list[BackboneOf]:
        return self.served_backbones(rung)

    def _forms(self, widths: Widths) -> dict[str, TensorForm]:
        return noisy_forms(self.spec)

    def _size_of(self, arrays: Arrays, images: int) -> float:
        """Noise can make any sums, so only their size can be judged."""
        return float(np.sqrt(np.square(arrays[CLASS_SUMS], dtype=np.float64).mean()))

    def _carried(self, arrays: Arrays, rows: ClassRows) -> Arrays:
        return self.half.carried_extras(arrays, rows)

    def keep(
        self,
        connection: Connection,
        lease: Lease,
        round_: Round,
        checked: CheckedUpdate,
        staleness: int,
    ) -> None:
        super().keep(connection, lease, round_, checked, staleness)
        devices.record_spending(connection, lease.device_id, self.spec.privacy.epsilon)

    def mean_loss(self, connection: Connection, round_: Round) -> None:
        """Devices withhold theirs, and report zero."""

    def spending(self, connection: Connection, federation_id: int) -> tuple[float, int]:
        return devices.spending(connection, federation_id)
