"""Server half of `attending`: a wider slice to score once, and then the channels it kept."""

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState
from fedfit_core.ladder import widened
from fedfit_core.layout import Widths
from fedfit_core.methods.attending import AttendingSettings
from fedfit_core.slicing import Selection, narrowed
from fedfit_core.wire import Payload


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
