"""Device half of `head`: what a solved head comes with, and how far it leans."""

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.methods import DeviceHalf
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.methods.directions import PROJECTION
from fedfit_core.methods.head import HeadSettings
from fedfit_core.methods.statistics import FIT, HeadStatistics, features_at
from fedfit_core.model.blueprint import Model
from fedfit_core.model.slicing import widths_of
from fedfit_core.model.tensors import Array

# The personal head is solved with the device's own labels, which leans it already.
_PRIOR_SHARE = 0.6


class HeadDevice(DeviceHalf[HeadSettings]):
    def shared_model(self, served: Payload) -> Model:
        return self.model_from(served.split_off(FIT)[0].split_off(PROJECTION)[0])

    def head_statistics_in(self, served: Payload) -> HeadStatistics | None:
        if not (parts := served.split_off(FIT)[1]):
            return None
        classes = len(self.spec.classes)
        features = features_at(self.spec, widths_of(served.selection))
        shapes = zip(
            HeadStatistics._fields,
            ((classes, features), (classes,), (3,), (features,)),
            strict=True,
        )
        # A download that an earlier release has stored has no squares.
        parts = {"squares": np.zeros(features, np.float32)} | parts
        forms = {name: TensorForm(FIT, shape) for name, shape in shapes}
        check_tensors(Payload().with_extras(parts, FIT), forms)
        return HeadStatistics(**parts)

    def logit_offset(self, examples: Examples) -> Array:
        return np.float32(_PRIOR_SHARE) * self.solved_head_prior(examples)
