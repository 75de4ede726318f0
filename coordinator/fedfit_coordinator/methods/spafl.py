"""Server half of `spafl`: the plain mean of the thresholds. Weights never leave the devices."""

from collections.abc import Iterable

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload, TensorForm
from fedfit_core.methods.spafl import THRESHOLD, SpaFlSettings, threshold_forms, thresholds_name
from fedfit_core.model.slicing import Selection
from fedfit_core.model.tensors import Widths


class SpaFlServer(ServerHalf[SpaFlSettings]):
    is_nested = False

    def initial_state(self) -> SharedState:
        widths = self.layout.widths
        return SharedState(
            {}, {thresholds_name(g): np.zeros(widths[g], np.float32) for g in widths}
        )

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        """The selection only says how many units may live. Initial weights follow from the seed."""
        return Payload(widths).with_extras(state.extras, THRESHOLD)

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        return threshold_forms(self.layout)

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        sums, count = {name: np.zeros_like(array) for name, array in state.extras.items()}, 0
        for update in updates:
            count += 1
            for name, thresholds in update.payload.arrays.items():
                sums[name] += thresholds
        return SharedState({}, {name: total / np.float32(count) for name, total in sums.items()})
