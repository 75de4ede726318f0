"""Device half of `head`: send the sums of all labelled images' features."""

from dataclasses import replace

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.methods import Assignment, DeviceHalf, Outcome
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.methods.head import CAUTION, HeadSettings
from fedfit_core.methods.sums import FIT, Fit, feature_count
from fedfit_core.model.layout import Model
from fedfit_core.model.slicing import widths_of
from fedfit_core.model.tensors import Array

_SUMMED_AT = "summed_at"


class HeadDevice(DeviceHalf[HeadSettings]):
    def sum_features(self, work: Assignment) -> Outcome:
        version = {_SUMMED_AT: np.array(divmod(work.version, 2**16), np.float32)}
        return replace(
            super().sum_features(work), memory=Payload().with_extras(version, _SUMMED_AT)
        )

    def summed_examples(self, work: Assignment) -> Examples:
        """No hold-out is needed, as any image can be taken out of the head again."""
        return work.examples + work.hold_out if work.hold_out else work.examples

    def shared_model(self, served: Payload) -> Model:
        return self.model_from(served.split_off(FIT)[0])

    def fit_in(self, served: Payload) -> Fit | None:
        if not (parts := served.split_off(FIT)[1]):
            return None
        classes = len(self.spec.classes)
        features = feature_count(self.spec.blueprint, widths_of(served.selection))
        shapes = zip(Fit._fields, ((classes, features), (classes,), (3,)), strict=True)
        forms = {name: TensorForm(FIT, shape) for name, shape in shapes}
        check_tensors(Payload().with_extras(parts, FIT), forms)
        return Fit(**parts)

    def has_summed_into(self, version: int, memory: Payload | None) -> bool:
        return memory is not None and divmod(version, 2**16) > tuple(memory.arrays[_SUMMED_AT])

    def logit_offset(self, examples: Examples) -> Array:
        return np.float32(CAUTION) * self.solved_head_prior(examples)
