"""Devices send batches of their features, and each rung's head is solved from those."""

from collections.abc import Iterator

import numpy as np
from sqlalchemy import Connection

from fedfit_coordinator.channels.plain import Collected
from fedfit_coordinator.learners.base import ServerLearner
from fedfit_coordinator.store.records import Federation, Round, SharedState
from fedfit_core.formats import wire
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.batches import MOST_BATCHES
from fedfit_core.messages.protocol import Learner, UpdateReport
from fedfit_core.methods.batches import COUNTS, LABELS, Batches, batch_forms, slot_forms
from fedfit_core.model.slicing import check_selection
from fedfit_core.model.tensors import Widths
from fedfit_core.options import Policy
from fedfit_core.support.errors import FormatError


class Statistics(ServerLearner):
    """Of a backbone that gradients change in other rounds, so they count in one round only."""

    name, has_scale = Learner.STATISTICS, False

    def task_backbones(self, rung: int) -> list[int]:
        return list(range(rung, len(self.spec.ladder)))

    def size_limit(self, widths: Widths) -> int:
        forms = slot_forms if self.spec.privacy.secure_aggregation else batch_forms
        return wire.MAX_HEADER_BYTES + wire.size_of(forms(self.spec, self.spec.rung_around(widths)))

    def _check_tensors(self, payload: Payload, report: UpdateReport, widths: Widths) -> float:
        check_selection(payload.selection, within=widths)
        count = payload.arrays[COUNTS].size if COUNTS in payload.arrays else 0
        if not 1 <= count <= MOST_BATCHES or report.steps:
            raise FormatError(f"statistics are 1 to {MOST_BATCHES:,} batches, and take no steps")
        wire.check_tensors(payload, batch_forms(self.spec, self.spec.rung_around(widths), count))
        (batches := Batches.unpack(payload.arrays)).check(len(self.spec.classes), report.images)
        return batches.size

    def collect(
        self, connection: Connection, federation: Federation, round_: Round, base: SharedState
    ) -> Collected:
        collected = super().collect(connection, federation, round_, base)
        return collected._replace(rungs=[min(one.means) for one in self._batches(collected)])

    @np.errstate(all="ignore")
    def aggregate(
        self, policy: Policy, base: SharedState, collected: Collected
    ) -> SharedState | None:
        return self.half.solve(base, self._batches(collected))

    def _batches(self, collected: Collected) -> Iterator[Batches]:
        """Of today's classes, by their numbers. One that had to be clipped is left out."""
        numbers = self.spec.class_index.numbers
        for update in collected.read(None):
            if LABELS in update.payload.arrays and update.weight == 1:
                own = Batches.unpack(update.payload.arrays).numbered(
                    update.class_numbers or numbers
                )
                if (is_kept := np.isin(own.labels, numbers)).any():
                    yield own.only(is_kept)
