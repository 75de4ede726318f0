"""Device half of `local`: train one's own model from round to round, and share none of it."""

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import is_inside, slice_model


class LocalDevice(DeviceHalf[TrainingSettings]):
    def train(self, work: FitConfig) -> FitResult:
        model = self.model_from(work.global_model)
        own = self.own_model(work.global_model, work.memory)
        # A device that has grown keeps its smaller, trained model.
        if own and is_inside(model.layout.widths, own.layout.widths):
            model = slice_model(own, model.layout.widths)
        elif own:
            model = own
        trained, metrics = self.fit_plainly(model, work)
        widths = model.layout.widths
        return FitResult(Payload(widths), metrics, Payload.of(self.layout, widths, trained))

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        return self.model_from(memory) if memory else None
