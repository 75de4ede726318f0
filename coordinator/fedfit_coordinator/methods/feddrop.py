"""Server half of `feddrop`: random channels for each device in each round."""

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState
from fedfit_core.formats.wire import Payload
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.slicing import Selection
from fedfit_core.model.tensors import Widths


class FedDropServer(ServerHalf[TrainingSettings]):
    is_nested = False

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        selection = {
            group: np.sort(rng.choice(full, widths[group], replace=False)).tolist()
            for group, full in self.layout.widths.items()
        }
        return self.sliced(state, selection)
