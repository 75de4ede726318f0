"""Devices train their slices, and a round's changes move the global model."""

from collections.abc import Iterator

import numpy as np

from fedfit_coordinator.aggregation import agreeing_on, change_size, robust_changes
from fedfit_coordinator.channels.plain import Collected
from fedfit_coordinator.learners.base import ServerLearner
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.protocol import Learner, UpdateReport
from fedfit_core.model.tensors import Widths
from fedfit_core.options import Policy


class Gradients(ServerLearner):
    name, has_scale = Learner.GRADIENTS, True

    def size_limit(self, widths: Widths) -> int:
        return self.half.size_limit(widths)

    def _check_tensors(self, payload: Payload, report: UpdateReport, widths: Widths) -> float:
        self.half.check(payload, widths)
        return change_size(self.spec.layout, payload)

    @np.errstate(all="ignore")
    def aggregate(
        self, policy: Policy, base: SharedState, collected: Collected
    ) -> SharedState | None:
        def read(tensor: str | None = None) -> Iterator[Update]:
            return map(self.half.carried_update, collected.read(tensor))

        if not collected.rungs:
            return None
        inputs, layout = read(), self.spec.layout
        if policy.average != "mean":
            changes = robust_changes(
                layout,
                policy.trim if policy.average == "trimmed" else 0.5,
                lambda name: (update.payload for update in read(name)),
                sparse=self.half.settings.upload_fraction < 1,
            )
            inputs = agreeing_on(layout, changes, inputs)
        return self.half.aggregate(base, inputs)
