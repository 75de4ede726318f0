"""Server half of `fedavg`: everyone trains the size of the smallest device seen so far."""

from collections.abc import Iterable

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.ladder import overlap
from fedfit_core.model.slicing import widths_of
from fedfit_core.model.tensors import Widths

_COMMON_WIDTHS = "common_widths"


class FedAvgServer(ServerHalf[TrainingSettings]):
    def serve(self, state: SharedState, widths: Widths) -> Payload:
        return self.sliced(state, overlap(widths, self._common(state)))

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        common, average = self._common(state), PartialAverage(self.layout)
        for update in updates:
            common = overlap(common, widths_of(update.payload.selection))
            average.add(update.payload.selection, update.payload.arrays, update.report.images)
        extras = {_COMMON_WIDTHS: np.array(list(common.values()), np.float32)}
        return SharedState(average.applied_to(state.weights), extras)

    def _common(self, state: SharedState) -> Widths:
        if _COMMON_WIDTHS not in state.extras:
            return self.layout.widths
        return dict(zip(self.layout.widths, map(int, state.extras[_COMMON_WIDTHS]), strict=True))
