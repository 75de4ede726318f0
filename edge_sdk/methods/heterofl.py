"""Device half of `heterofl`."""

from dataclasses import replace

import numpy as np

from edge_sdk.methods import Assignment, DeviceHalf, Outcome
from fedfit_core.layout import STATISTIC
from fedfit_core.methods.heterofl import (
    SIZE_STATISTICS,
    HeteroFlSettings,
    sizes_to_collect,
    statistics_of,
)
from fedfit_core.model import Model
from fedfit_core.slicing import slice_model


class HeteroFlDevice(DeviceHalf[HeteroFlSettings]):
    def train(self, work: Assignment) -> Outcome:
        from edge_sdk.training.network import Network
        from edge_sdk.training.static_norm import collect_statistics, fit_scaled

        model = self.model_from(work.offer)
        present = np.bincount(work.examples.labels, minlength=len(self.spec.classes)) > 0
        present |= not self.settings.mask_absent_classes
        network = Network(model)
        effort = fit_scaled(network, self.layout, present, work, self.settings)
        trained = Model(model.blueprint, network.arrays())
        update = self.changes(work.offer.selection, model.weights, trained.weights)
        update, _ = update.split_off(STATISTIC)
        masks = {
            name: np.broadcast_to(present, array.shape[::-1]).T
            for name, array in update.arrays.items()
            if self.layout.tensors[name].node == model.blueprint.head.name and not present.all()
        }
        statistics = {}
        for name, size in sizes_to_collect(
            self.layout, self.spec.ladder, model.layout.widths
        ).items():
            found = collect_statistics(slice_model(trained, size), work.examples)
            statistics[name] = np.concatenate([found[s.name] for s in statistics_of(self.layout)])
        return Outcome(
            replace(update, masks=masks).with_extras(statistics, SIZE_STATISTICS), effort
        )
