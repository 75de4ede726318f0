"""Server half of `fedmap`: a logit for each channel ranks them for any size."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedfit_coordinator.methods import ServerHalf
from fedfit_coordinator.store.records import SharedState, Update
from fedfit_core.formats.wire import Payload, TensorForm
from fedfit_core.methods.fedmap import LOGIT, FedMapSettings, logits_name
from fedfit_core.model.averaging import PartialAverage
from fedfit_core.model.ladder import widened
from fedfit_core.model.slicing import Selection, top_channels, widths_of
from fedfit_core.model.tensors import Arrays, Segment, TensorSpec, Widths

_NOISE = "noise"


class FedMapServer(ServerHalf[FedMapSettings]):
    is_nested = False

    def initial_state(self) -> SharedState:
        extras = {
            logits_name(g): np.zeros(full, np.float32) for g, full in self.layout.widths.items()
        }
        noise = np.array([self.settings.noise], np.float32)
        return SharedState(super().initial_state().weights, extras | {_NOISE: noise})

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        return self.sliced(state, top_channels(self._logits(state), widths))

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        logits = self._logits(state)
        noisy = {
            g: own + state.extras[_NOISE] * rng.gumbel(size=len(own)) for g, own in logits.items()
        }
        selection = top_channels(noisy, widened(self.layout, widths, self.settings.candidate_width))
        held = {logits_name(group): logits[group][kept] for group, kept in selection.items()}
        return self.sliced(state, selection).with_extras(held, LOGIT)

    def update_forms(self, selection: Selection) -> dict[str, TensorForm]:
        logits = {logits_name(g): TensorForm(LOGIT, (n,)) for g, n in widths_of(selection).items()}
        return super().update_forms(selection) | logits

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        # A group's logits lie along its channels as a bias does, so they average the same way.
        specs = [
            TensorSpec(g, "logits", ((Segment(g, 1),),), kind=LOGIT) for g in self.layout.widths
        ]
        tensors = {**self.layout.tensors, **{spec.name: spec for spec in specs}}
        average = PartialAverage(replace(self.layout, tensors=tensors))
        for update in updates:
            average.add(update.payload.selection, update.payload.arrays, update.report.images)
        logits = average.applied_to({spec.name: state.extras[spec.name] for spec in specs})
        noise = state.extras[_NOISE] * np.float32(self.settings.noise_fading)
        return SharedState(average.applied_to(state.weights), logits | {_NOISE: noise})

    def _logits(self, state: SharedState) -> Arrays:
        return {group: state.extras[logits_name(group)] for group in self.layout.widths}
