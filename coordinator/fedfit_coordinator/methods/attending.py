"""Server half of `attending`: a wider slice to score once, and then the channels it kept."""

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.attending import AttendingSettings
from fedfit_core.model.ladder import widened
from fedfit_core.model.slicing import Selection, narrowed
from fedfit_core.model.tensors import Widths


class AttendingServer(ServerHalf[AttendingSettings]):
    is_nested = False

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        if previous is None:
            return self.sliced(state, widened(self.layout, widths, self.settings.scoring_width))
        # Matched by rank, a device's best channel is channel 0, whatever it was before.
        by_rank = self.settings.matching == "rank"
        return self.sliced(state, widths if by_rank else narrowed(previous, widths))
