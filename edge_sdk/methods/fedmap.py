"""Device half of `fedmap`: probe a wider slice, then train its likeliest channels."""

import numpy as np

from edge_sdk.learning.fit import FitConfig, FitResult
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.methods.baselines import LOGIT, FedMapSettings, logits_name
from fedfit_core.model.slicing import (
    compose,
    overlap,
    slice_model,
    top_channels,
    widened,
    widths_of,
)
from fedfit_core.model.tensors import Widths


class FedMapDevice(DeviceHalf[FedMapSettings]):
    def train(self, work: FitConfig) -> FitResult:
        from edge_sdk.methods.torch.probing import probe

        weights, extras = work.global_model.split_off(LOGIT)
        candidate = self.model_from(weights)
        held = widths_of(weights.selection)
        forms = {logits_name(group): TensorForm(LOGIT, (width,)) for group, width in held.items()}
        check_tensors(Payload().with_extras(extras, LOGIT), forms)
        logits = {group: extras[logits_name(group)] for group in held}
        widths = overlap(held, self.spec.ladder[work.task.rung])

        opening = work.opening(self.settings.probe_steps)
        changes, probing = probe(candidate, logits, widths, opening, self.settings)
        best = top_channels({group: logits[group] + changes[group] for group in held}, widths)
        small = slice_model(candidate, best)
        trained, metrics = self.fit_plainly(small, work)
        update = self.changes(compose(weights.selection, best), small.weights, trained)
        moved = {logits_name(group): changes[group][kept] for group, kept in best.items()}
        return FitResult(update.with_extras(moved, LOGIT), metrics.after(probing))

    def stand_in(self, widths: Widths) -> Payload:
        wider = widened(self.layout, widths, self.settings.candidate_width)
        logits = {logits_name(group): np.zeros(width, np.float32) for group, width in wider.items()}
        return super().stand_in(wider).with_extras(logits, LOGIT)
