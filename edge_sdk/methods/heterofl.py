"""Device half of `heterofl`."""

from dataclasses import replace

import numpy as np

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.learning.recipe import Loss
from edge_sdk.methods import DeviceHalf
from fedfit_core.methods.baselines import (
    SIZE_STATISTICS,
    HeteroFlSettings,
    sizes_to_collect,
    statistics_of,
)
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import slice_model
from fedfit_core.model.tensors import STATISTIC


class HeteroFlDevice(DeviceHalf[HeteroFlSettings]):
    def train(self, work: FitConfig) -> FitResult:
        from edge_sdk.engines.onnx.passes import collect_statistics

        model = self.model_from(work.global_model)
        present = np.bincount(work.examples.labels, minlength=len(self.spec.classes)) > 0
        present |= not self.settings.mask_absent_classes
        # Each convolution's output is divided by the share of its channels that this size has.
        scales = {
            layer.name: self.layout.shapes[layer.name][0] / layer.channels
            for layer in model.blueprint.layers
            if self.layout.tensors[f"{layer.name}.weight"].kernel
        }
        weights, metrics = self.fit(
            model, work, Loss(present_classes=present, output_scales=scales)
        )
        trained = Model(model.blueprint, weights)
        update = self.changes(work.global_model.selection, model.weights, trained.weights)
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
            found = collect_statistics(slice_model(trained, size), work)
            statistics[name] = np.concatenate([found[s.name] for s in statistics_of(self.layout)])
        return FitResult(
            replace(update, masks=masks).with_extras(statistics, SIZE_STATISTICS), metrics
        )
