"""Server half of `fedfit`: momentum on the partial average of the devices' changes."""

from collections.abc import Iterable

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.averaging import PartialAverage
from fedfit_core.layout import WEIGHT
from fedfit_core.methods.fedfit import FedfitSettings
from fedfit_core.model import Arrays


class FedfitServer(ServerHalf[FedfitSettings]):
    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        average = PartialAverage(self.layout)
        for update in updates:
            average.add(update.payload.selection, update.payload.arrays, update.report.samples)
        weights: Arrays = {}
        velocities: Arrays = {}
        for name, spec in self.layout.tensors.items():
            step = average.mean(name)
            # Momentum would overshoot a statistic, and could make a variance negative.
            if spec.kind == WEIGHT:
                if name in state.extras:
                    step += np.float32(self.settings.server_momentum) * state.extras[name]
                velocities[name] = step
            weights[name] = state.weights[name] + step * average.held(name)
        return SharedState(weights, velocities)
