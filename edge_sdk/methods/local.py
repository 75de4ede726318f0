"""Device half of `local`: train one's own model from round to round, and share none of it."""

from edge_sdk.learning.assignment import Assignment, Outcome
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload
from fedfit_core.methods import TrainingSettings
from fedfit_core.model.ladder import is_inside
from fedfit_core.model.layout import Model
from fedfit_core.model.slicing import slice_model


class LocalDevice(DeviceHalf[TrainingSettings]):
    def train(self, work: Assignment) -> Outcome:
        model = self.model_from(work.offer)
        own = self.own_model(work.offer, work.memory)
        # A device that has grown keeps its smaller, trained model.
        if own and is_inside(model.layout.widths, own.layout.widths):
            model = slice_model(own, model.layout.widths)
        elif own:
            model = own
        trained, effort = self.fit_plainly(model, work)
        widths = model.layout.widths
        return Outcome(Payload(widths), effort, Payload.of(self.layout, widths, trained))

    def own_model(self, served: Payload, memory: Payload | None) -> Model | None:
        return self.model_from(memory) if memory else None
