"""Server half of `heterofl`: nested slices share their weights, but not their statistics."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.averaging import PartialAverage
from fedfit_core.errors import InputError
from fedfit_core.layout import STATISTIC, Widths
from fedfit_core.methods.heterofl import HeteroFlSettings
from fedfit_core.model import Arrays
from fedfit_core.slicing import (
    Selection,
    tensor_index,
    widths_of,
)
from fedfit_core.wire import Payload, TensorForm


class HeteroFlServer(ServerHalf[HeteroFlSettings]):
    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload = self.sliced(state, widths)
        payload.arrays.update(self._statistics_at(state, self._rung_of(widths)))
        return payload

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        head = self.spec.blueprint.head.name
        return {
            name: form._replace(may_mask=self.layout.tensors[name].node == head)
            for name, form in super().update_forms(selection).items()
        }

    def check(self, update: Payload, widths: Widths) -> None:
        super().check(update, widths)
        if update.selection != widths:
            raise InputError("the selection must be the whole of the task's size")

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        average = PartialAverage(self.layout)
        sums: Arrays = {}
        images: Counter[str] = Counter()
        for update in updates:
            weights, changes = update.payload.split_off(STATISTIC)
            samples, rung = update.report.samples, self._rung_of(widths_of(weights.selection))
            average.add(weights.selection, weights.arrays, samples, weights.masks)
            for name, base in self._statistics_at(state, rung).items():
                key = f"{rung}/{name}"
                sums[key] = sums.get(key, 0) + samples * (base + changes[name])
                images[key] += samples
        collected = {key: total / np.float32(images[key]) for key, total in sums.items()}
        return SharedState(average.applied_to(state.weights), state.extras | collected)

    def _statistics_at(self, state: SharedState, rung: int) -> Arrays:
        """A size that no device has borrows the statistics of the next larger one that some do."""
        ladder, statistics = self.spec.ladder, Arrays()
        for name, spec in self.layout.tensors.items():
            if spec.kind == STATISTIC:
                lender = next((r for r in range(rung, 0, -1) if f"{r}/{name}" in state.extras), 0)
                whole = state.extras.get(f"{lender}/{name}", state.weights[name])
                statistics[name] = whole[tensor_index(spec, ladder[rung], ladder[lender])]
        return statistics

    def _rung_of(self, widths: Widths) -> int:
        return self.spec.ladder.index(dict(widths))
