"""Server half of `heterofl`: nested slices share their weights, but not their statistics."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload, TensorForm, check_variances
from fedfit_core.methods.heterofl import (
    SIZE_STATISTICS,
    HeteroFlSettings,
    sizes_to_collect,
    statistics_of,
)
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.slicing import Selection, widths_of
from fedfit_core.model.tensors import STATISTIC, Array, Arrays, Widths


class HeteroFlServer(ServerHalf[HeteroFlSettings]):
    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload = self.sliced(state, widths)
        own = next(iter(sizes_to_collect(self.layout, self.spec.ladder, widths)), None)
        if own in state.extras:
            payload.arrays.update(self._unpacked(state.extras[own], widths))
        return payload

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        head = self.spec.blueprint.head.name
        forms = {
            name: form._replace(may_mask=self.layout.tensors[name].node == head)
            for name, form in super().update_forms(selection).items()
            if form.kind != STATISTIC
        }
        sizes = sizes_to_collect(self.layout, self.spec.ladder, widths_of(selection))
        for name, size in sizes.items():
            length = sum(spec.shape(size)[0] for spec in statistics_of(self.layout))
            forms[name] = TensorForm(SIZE_STATISTICS, (length,))
        return forms

    def check(self, update: Payload, widths: Widths) -> None:
        super().check(update, widths)
        sizes = sizes_to_collect(self.layout, self.spec.ladder, widths_of(update.selection))
        for name, size in sizes.items():
            check_variances(self.layout, self._unpacked(update.arrays[name], size))

    def _unpacked(self, statistics: Array, widths: Widths) -> Arrays:
        specs = statistics_of(self.layout)
        parts = np.split(statistics, np.cumsum([spec.shape(widths)[0] for spec in specs])[:-1])
        return {spec.name: part for spec, part in zip(specs, parts, strict=True)}

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        average = PartialAverage(self.layout)
        sums: Arrays = {}
        images: Counter[str] = Counter()
        for update in updates:
            weights, statistics = update.payload.split_off(SIZE_STATISTICS)
            count = update.report.images
            average.add(weights.selection, weights.arrays, count, weights.masks)
            for name, values in statistics.items():
                sums[name] = sums.get(name, 0) + count * values
                images[name] += count
        collected = {name: total / np.float32(images[name]) for name, total in sums.items()}
        return SharedState(average.applied_to(state.weights), state.extras | collected)
