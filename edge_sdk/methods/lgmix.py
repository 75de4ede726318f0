"""Device half of `lgmix`: a personal model moves by a mix of its own update and the global one."""

import numpy as np

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.baselines import LgMixSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import widths_of

_MIXING = "mixing"
_SMALLEST_VARIANCE = 1e-6


def spread_ratio(personal: float, shared: float) -> float:
    return personal / (personal + shared) if personal + shared else 0.5


class LgMixDevice(DeviceHalf[LgMixSettings]):
    """It keeps w + lambda * own change - (1 - lambda) * u. Adding (1 - lambda) times any later u
    then gives the personal model, however many rounds the device has missed."""

    def train(self, work: FitConfig) -> FitResult:
        from edge_sdk.engines.onnx.passes import feature_spread

        shared = self.model_from(work.global_model)
        personal = self.own_model(work.global_model, work.memory) or shared
        trained, metrics = self.fit_plainly(personal, work)
        update = self.changes(work.global_model.selection, personal.weights, trained)

        share, rounds = work.memory.arrays[_MIXING].tolist() if work.memory else (0, 0)
        if self.settings.fixed_lambda is None:
            spreads = [feature_spread(model, work) for model in (personal, shared)]
            share += (spread_ratio(*spreads) - share) / (rounds + 1)
        else:
            share = self.settings.fixed_lambda
        kept = {
            name: personal.weights[name] + share * change - (1 - share) * shared.weights[name]
            for name, change in update.arrays.items()
        }
        mixing = {_MIXING: np.array([share, rounds + 1], np.float32)}
        memory = Payload.of(self.layout, work.global_model.selection, kept).with_extras(
            mixing, _MIXING
        )
        return FitResult(update, metrics, memory)

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        """None after a change of size, when the device starts again from the shared model."""
        if memory is None or widths_of(memory.selection) != widths_of(served.selection):
            return None
        shared, share = self.model_from(served), memory.arrays[_MIXING][0]
        weights = {
            name: u if self.layout.tensors[name].frozen else memory.arrays[name] + (1 - share) * u
            for name, u in shared.weights.items()
        }
        for name, spec in self.layout.tensors.items():
            if spec.role == "variance":
                weights[name] = weights[name].clip(_SMALLEST_VARIANCE)
        return Model(shared.blueprint, weights)
