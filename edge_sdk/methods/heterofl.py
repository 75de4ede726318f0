"""Device half of `heterofl`."""

from dataclasses import replace

import numpy as np

from edge_sdk.methods import Assignment, DeviceHalf, Outcome
from fedfit_core.methods.heterofl import HeteroFlSettings


class HeteroFlDevice(DeviceHalf[HeteroFlSettings]):
    def train(self, work: Assignment) -> Outcome:
        from edge_sdk.training.network import Network
        from edge_sdk.training.static_norm import fit_scaled

        model = self.model_from(work.offer)
        present = np.bincount(work.examples.labels, minlength=len(self.spec.classes)) > 0
        present |= not self.settings.mask_absent_classes
        network = Network(model)
        effort = fit_scaled(network, self.layout, present, work, self.settings)
        update = self.changes(work.offer.selection, model.weights, network.arrays())
        masks = {
            name: np.broadcast_to(present, array.shape[::-1]).T
            for name, array in update.arrays.items()
            if self.layout.tensors[name].node == model.blueprint.head.name and not present.all()
        }
        return Outcome(replace(update, masks=masks), effort)
