"""Device half of `spafl`: dense weights rest on disk, and each round trains the living units."""

import numpy as np

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload, check_tensors
from fedfit_core.methods.baselines import THRESHOLD, SpaFlSettings, threshold_forms, thresholds_name
from fedfit_core.model.blueprint import Model, initial_model
from fedfit_core.model.slicing import (
    check_selection,
    slice_model,
    tensor_index,
    top_channels,
    widths_of,
)
from fedfit_core.model.tensors import Array, Arrays, Widths

_LEAST_ALIVE = 0.01

# A layer of one channel has no channel group, so its model would no longer match the ladder.
_FEWEST_UNITS = 2


def importance_step(weight: Array, threshold_change: Array) -> Array:
    """A unit that the others found important, and so gave a lower threshold, grows here too."""
    rows = weight.reshape(len(weight), -1)
    shift = np.sign(rows.sum(axis=1)) * threshold_change / rows.shape[1]
    return np.asarray(rows - shift[:, None], np.float32).reshape(weight.shape)


def living_units(
    model: Model, thresholds: Arrays, cap: Widths
) -> tuple[dict[str, list[int]], Arrays]:
    """Those above their threshold, within the budget, and the thresholds after any reset."""
    margins, after = {}, dict(thresholds)
    for layer, own in thresholds.items():
        weight = model.weights[f"{layer}.weight"]
        mean_size = np.abs(weight).reshape(len(weight), -1).mean(axis=1)
        is_alive = mean_size > own
        if is_alive.mean() <= _LEAST_ALIVE or is_alive.sum() < _FEWEST_UNITS:
            after[layer] = np.zeros_like(own)
        margins[layer] = mean_size - after[layer]
    counts = {g: int(np.clip(np.sum(one > 0), _FEWEST_UNITS, cap[g])) for g, one in margins.items()}
    return {g: sorted(units) for g, units in top_channels(margins, counts).items()}, after


class SpaFlDevice(DeviceHalf[SpaFlSettings]):
    def train(self, work: FitConfig) -> FitResult:
        from edge_sdk.methods.torch.thresholds import fit_with_thresholds

        stored, received = self._caught_up(work.global_model, work.memory)
        living, thresholds = living_units(stored, received, widths_of(work.global_model.selection))
        compact = slice_model(stored, living)
        trained, thresholds, metrics = fit_with_thresholds(
            stored, compact, living, thresholds, work, self.settings
        )
        weights = {name: array.copy() for name, array in stored.weights.items()}
        for name, spec in self.layout.tensors.items():
            weights[name][tensor_index(spec, living, self.layout.widths)] = trained[name]
        update = Payload(widths_of(living)).with_extras(_named(thresholds), THRESHOLD)
        memory = Payload.of(self.layout, self.layout.widths, weights)
        return FitResult(update, metrics, memory.with_extras(_named(received), THRESHOLD))

    def shared_model(self, served: Payload) -> Model:
        return self._compact(served, None)

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        return self._compact(served, memory) if memory else None

    def served_stand_in(self, widths: Widths) -> Payload:
        zeros = {group: np.zeros(full, np.float32) for group, full in self.layout.widths.items()}
        return Payload(widths).with_extras(_named(zeros), THRESHOLD)

    def _compact(self, served: Payload, memory: Payload | None) -> Model:
        stored, thresholds = self._caught_up(served, memory)
        return slice_model(stored, living_units(stored, thresholds, widths_of(served.selection))[0])

    def _caught_up(self, served: Payload, memory: Payload | None) -> tuple[Model, Arrays]:
        """The stored weights, moved by how the shared thresholds have changed since last time."""
        check_selection(served.selection, within=self.layout.widths)
        check_tensors(served, threshold_forms(self.layout))
        if memory:
            kept, earlier = memory.split_off(THRESHOLD)
            weights = dict(kept.arrays)
        else:
            weights, earlier = initial_model(self.spec.blueprint, self.spec.seed).weights, {}
        thresholds = {group: served.arrays[thresholds_name(group)] for group in self.layout.widths}
        for layer, now in thresholds.items():
            change = now - earlier.get(thresholds_name(layer), 0)
            weights[f"{layer}.weight"] = importance_step(weights[f"{layer}.weight"], change)
        return Model(self.spec.blueprint, weights), thresholds


def _named(thresholds: Arrays) -> Arrays:
    return {thresholds_name(group): values for group, values in thresholds.items()}
