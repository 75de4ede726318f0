"""Server half of `fedfit`: momentum on the partial average of the devices' changes."""

from collections.abc import Iterable

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.averaging import PartialAverage
from fedfit_core.layout import WEIGHT
from fedfit_core.methods.fedfit import FedfitSettings
from fedfit_core.model import Arrays

_USUAL_IMAGES = "usual_images"
_FULL_STEP_SHARE = 0.5
_FADING = 0.98


class FedfitServer(ServerHalf[FedfitSettings]):
    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        average = PartialAverage(self.layout)
        images = 0
        for update in updates:
            images += update.report.samples
            average.add(update.payload.selection, update.payload.arrays, update.report.samples)
        # A round of far fewer images than usual moves the model less, or one small device that
        # is left alone would undo what the others taught it.
        usual = state.extras[_USUAL_IMAGES].item() if _USUAL_IMAGES in state.extras else images
        reach = np.float32(min(1, images / (_FULL_STEP_SHARE * usual)))
        usual = max(images, _FADING * usual)
        weights: Arrays = {}
        extras: Arrays = {_USUAL_IMAGES: np.array([usual], np.float32)}
        for name, spec in self.layout.tensors.items():
            if spec.frozen:
                weights[name] = state.weights[name]
                continue
            step = average.mean(name)
            # Momentum would overshoot a statistic, and could make a variance negative.
            if spec.kind == WEIGHT:
                if name in state.extras:
                    step += np.float32(self.settings.server_momentum) * state.extras[name]
                extras[name] = step
            weights[name] = state.weights[name] + reach * step * average.held(name)
        return SharedState(weights, extras)

    def at_rest(self, state: SharedState) -> SharedState:
        rest = {name: value for name, value in state.extras.items() if name == _USUAL_IMAGES}
        return SharedState(state.weights, rest)
