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
        """A size that no device has borrows the statistics of the next larger one that some do."""
        payload = self.sliced(state, widths)
        for name in self._statistics():
            for rung in range(self._rung_of(widths), -1, -1):
                if (collected := state.extras.get(f"{rung}/{name}")) is not None:
                    own = self.spec.ladder[rung]
                    index = tensor_index(self.layout.tensors[name], widths, own)
                    payload.arrays[name] = collected[index]
                    break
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
        average, statistics = PartialAverage(self.layout), self._statistics()
        sums: Arrays = {}
        images: Counter[str] = Counter()
        for update in updates:
            payload, samples = update.payload, update.report.samples
            weights = {n: array for n, array in payload.arrays.items() if n not in statistics}
            average.add(payload.selection, weights, samples, payload.masks)
            widths = widths_of(payload.selection)
            base = self.serve(state, widths).arrays if statistics else {}
            for name in statistics:
                key = f"{self._rung_of(widths)}/{name}"
                sums[key] = sums.get(key, 0) + samples * (base[name] + payload.arrays[name])
                images[key] += samples
        collected = {key: total / np.float32(images[key]) for key, total in sums.items()}
        return SharedState(average.applied_to(state.weights), state.extras | collected)

    def _statistics(self) -> list[str]:
        return [name for name, spec in self.layout.tensors.items() if spec.kind == STATISTIC]

    def _rung_of(self, widths: Widths) -> int:
        return self.spec.ladder.index(dict(widths))
