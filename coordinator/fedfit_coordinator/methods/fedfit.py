"""Server half of `fedfit`: Nesterov momentum on the partial average of the devices' changes."""

import numpy as np
from numpy.typing import NDArray

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState
from fedfit_core.methods.fedfit import FedfitSettings
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.tensors import WEIGHT, Array, Arrays

_USUAL_IMAGES = "usual_images"
_FULL_STEP_SHARE = 0.5
_FADING = 0.98


class FedfitServer(ServerHalf[FedfitSettings]):
    def step(self, state: SharedState, total: PartialAverage) -> SharedState:
        images = total.weight
        # A round of far fewer images than usual moves the model less, or one small device that
        # is left alone would undo what the others taught it.
        usual = state.extras[_USUAL_IMAGES].item() if _USUAL_IMAGES in state.extras else images
        reach = np.float32(min(1, images / (_FULL_STEP_SHARE * usual)))
        usual = max(images, _FADING * usual)
        weights: Arrays = dict(state.weights)
        extras: Arrays = {_USUAL_IMAGES: np.array([usual], np.float32)}
        momentum = np.float32(self.settings.server_momentum)
        for name, spec in self.layout.tensors.items():
            if spec.frozen:
                continue
            step = total.take_mean(name)
            if spec.kind == WEIGHT:
                # The mean of a few devices is noisier, and leans to their classes.
                step *= np.sqrt(total.weight_of(name) / images).clip(
                    self.settings.rare_channel_floor
                )
            # Momentum would overshoot a statistic, and could make a variance negative.
            if spec.kind == WEIGHT and momentum:
                extras[name] = step + momentum * state.extras.get(name, 0)
                # Nesterov's form: devices train from where the momentum is about to lead.
                step += momentum * extras[name]
            step *= reach * total.held(name)
            weights[name] = np.add(step, state.weights[name], out=step)
            if spec.scale_free and self.settings.filter_rate:
                # Steps are a share of the norm, which would otherwise grow without end.
                shrinking = _norm_ratio(state.weights[name], weights[name], total.held(name))
                for array in (weights[name], *([extras[name]] if momentum else [])):
                    array *= shrinking
        return SharedState(weights, extras)

    def at_rest(self, state: SharedState) -> SharedState:
        rest = {name: value for name, value in state.extras.items() if name == _USUAL_IMAGES}
        return SharedState(state.weights, rest)


def _norm_ratio(before: Array, after: Array, held: NDArray[np.bool_]) -> Array:
    """Over the held part, and 1 elsewhere: channels that nobody trains must not fade."""
    old, new = (np.linalg.norm(array * held) for array in (before, after))
    return np.where(held, old / (new or 1), 1).astype(np.float32)
