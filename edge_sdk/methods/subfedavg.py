"""Device half of `subfedavg`: train a personal sub-network, and cut it when its gates allow."""

import math
from dataclasses import dataclass, replace

import numpy as np

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.baselines import SubFedAvgSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import (
    Selection,
    allowed_widths,
    compose,
    indices_of,
    narrowed,
    slice_model,
    tensor_index,
    top_channels,
    widths_of,
)
from fedfit_core.model.tensors import STATISTIC, Masks
from fedfit_core.model.topology import blocks_of

# A cut is made only while training still changes which channels or weights it would take.
_LEAST_CHANNEL_DIFFERENCE = 0.01
_LEAST_WEIGHT_DIFFERENCE = 0.0001


@dataclass(frozen=True)
class Cut:
    """The channels that stay, the best first, and the single weights that do."""

    channels: dict[str, list[int]]
    masks: Masks

    def differs_from(self, other: "Cut") -> bool:
        pairs = [(set(kept), set(other.channels[g])) for g, kept in self.channels.items()]
        channels = sum(len(one - two) for one, two in pairs) / max(
            1, sum(len(one) for one, _ in pairs)
        )
        differing = sum(int(np.sum(mask != other.masks[name])) for name, mask in self.masks.items())
        weights = differing / max(1, sum(mask.size for mask in self.masks.values()))
        return channels > _LEAST_CHANNEL_DIFFERENCE or weights > _LEAST_WEIGHT_DIFFERENCE

    def applied_to(self, model: Model) -> tuple[Model, Masks]:
        layout = model.layout
        weights = model.weights | {name: model.weights[name] * m for name, m in self.masks.items()}
        masks = {
            name: mask[tensor_index(layout.tensors[name], self.channels, layout.widths)]
            for name, mask in self.masks.items()
        }
        return slice_model(Model(model.blueprint, weights), self.channels), masks


class SubFedAvgDevice(DeviceHalf[SubFedAvgSettings]):
    def train(self, work: FitConfig) -> FitResult:
        from edge_sdk.engines.torch.network import accuracy
        from edge_sdk.methods.torch.masked import fit_masked

        offered = self.model_from(work.global_model)
        start, masks = self._resume(offered, work.global_model.selection, work.memory)
        first, last, metrics = fit_masked(start, masks, work, self.settings)
        trained = Model(start.blueprint, last)

        cut = self.candidate(trained, masks)
        # A device too small for a hold-out has only its training images to ask.
        judges = work.hold_out or work.examples
        if not (
            cut.differs_from(self.candidate(Model(start.blueprint, first), masks))
            and accuracy(cut.applied_to(trained)[0], judges) > self.settings.min_accuracy
        ):
            cut = Cut({g: indices_of(width) for g, width in trained.layout.widths.items()}, masks)

        kept, masks = cut.applied_to(trained)
        selection = compose(work.global_model.selection, cut.channels)
        before = slice_model(offered, cut.channels).weights
        update, _ = self.changes(selection, before, kept.weights).split_off(STATISTIC)
        memory = Payload.of(self.layout, selection, kept.weights)
        return FitResult(replace(update, masks=masks), metrics, replace(memory, masks=masks))

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        return self.model_from(replace(memory, masks={})) if memory else None

    def candidate(self, model: Model, masks: Masks) -> Cut:
        """One step further, but never past the targets."""
        settings, scores, widths = self.settings, {}, dict(model.layout.widths)
        for layer, block in blocks_of(model.blueprint).items():
            weight = model.weights[f"{layer}.weight"]
            scores[layer] = -np.arange(len(weight), dtype=np.float32)
            if f"{layer}.weight" not in masks:
                strengths = model.weights[f"{block.norm}.gain"][:, None] if block.norm else weight
                scores[layer] = np.abs(strengths).reshape(len(weight), -1).sum(axis=1)
                widths[layer] = self._next_width(layer, widths[layer])
        narrower = {}
        for name, mask in masks.items():
            alive = int(mask.sum())
            floor = math.ceil((1 - settings.weight_target) * mask.size)
            count = min(alive, max(floor, round((1 - settings.weight_step) * alive)))
            sizes = np.where(mask, np.abs(model.weights[name]), -1).ravel()
            narrower[name] = np.zeros(mask.shape, bool)
            narrower[name].flat[np.argsort(-sizes, kind="stable")[:count]] = True
        return Cut(top_channels(scores, widths), narrower)

    def _next_width(self, layer: str, width: int) -> int:
        full, settings = self.layout.widths[layer], self.settings
        options = [
            w for w in allowed_widths(full) if (1 - settings.channel_target) * full <= w < width
        ]
        wanted = (1 - settings.channel_step) * width
        return min(options, key=lambda option: abs(option - wanted), default=width)

    def _resume(
        self, offered: Model, selection: Selection, memory: Payload | None
    ) -> tuple[Model, Masks]:
        """The shared weights, with this device's own statistics and masks."""
        pruning, weights = self.settings.pruning, dict(offered.weights)
        masks = {
            name: np.ones(weights[name].shape, bool)
            for name, spec in self.layout.tensors.items()
            if spec.role == "weight"
            and (pruning == "unstructured" or (pruning == "hybrid" and not spec.kernel))
        }
        # It gets the last sub-network, or its leading channels after the budget shrank.
        widths = offered.layout.widths
        if memory and narrowed(memory.selection, widths) == narrowed(selection, widths):
            for name, spec in self.layout.tensors.items():
                index = tensor_index(spec, widths, widths_of(memory.selection))
                if spec.kind == STATISTIC:
                    weights[name] = memory.arrays[name][index]
                elif name in memory.masks:
                    masks[name] = memory.masks[name][index].copy()
        return Model(offered.blueprint, weights), masks
