"""Device half of `attending`: score channels once with attention, then train the best."""

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.baselines import AttendingSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import (
    compose,
    is_inside,
    overlap,
    slice_model,
    top_channels,
    widened,
)
from fedfit_core.model.tensors import Arrays, Widths
from fedfit_core.model.topology import blocks_of


def fold_gates(model: Model, gates: Arrays) -> Model:
    """Multiply each channel's outgoing weights by its mean gate."""
    weights = dict(model.weights)
    for group, block in blocks_of(model.blueprint).items():
        weight = weights[f"{block.reader}.weight"]
        by_channel = weight.reshape(len(weight), len(gates[group]), -1)
        weights[f"{block.reader}.weight"] = (by_channel * gates[group][:, None]).reshape(
            weight.shape
        )
    return Model(model.blueprint, weights)


class AttendingDevice(DeviceHalf[AttendingSettings]):
    def train(self, work: FitConfig) -> FitResult:
        offered, budget = self.model_from(work.global_model), self.spec.ladder[work.task.rung]
        if work.memory and is_inside(offered.layout.widths, budget):
            trained, metrics = self.fit_plainly(offered, work)
            selection, before = work.global_model.selection, offered.weights
        else:
            from edge_sdk.methods.torch.attention import score_channels

            settings = self.settings
            steps = max(1, work.steps * settings.scoring_epochs // settings.epochs)
            weights, scores, scoring = score_channels(offered, work.opening(steps), settings)
            widths = overlap(offered.layout.widths, budget)
            best = top_channels(scores, widths)
            small = slice_model(fold_gates(Model(offered.blueprint, weights), scores), best)
            trained, metrics = self.fit_plainly(small, work)
            metrics = metrics.after(scoring)
            # By rank, the best channels take the place of the first ones.
            place = widths if settings.matching == "rank" else best
            selection = compose(work.global_model.selection, place)
            before = slice_model(offered, place).weights
        memory = Payload.of(self.layout, selection, trained)
        return FitResult(self.changes(selection, before, trained), metrics, memory)

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        """Matched by index, its channels are not the leading ones that the coordinator serves."""
        return self.model_from(memory) if memory and self.settings.matching == "index" else None

    def stand_in(self, widths: Widths) -> Payload:
        return super().stand_in(widened(self.layout, widths, self.settings.scoring_width))
