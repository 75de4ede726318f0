"""Device half of `head`: send the sums of all labelled images' features."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.methods import Assignment, DeviceHalf, Effort, Outcome
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.methods.head import CAUTION, HeadSettings
from fedfit_core.methods.sums import FIT, Fit, feature_count
from fedfit_core.model.layout import Model
from fedfit_core.model.slicing import widths_of
from fedfit_core.model.tensors import Array

_SUMMED_AT, _SUMMED_IMAGES = "summed_at", "summed_images"


class HeadDevice(DeviceHalf[HeadSettings]):
    def sum_features(self, work: Assignment) -> Outcome:
        memory = {_SUMMED_AT: _halves([work.version])[0]}
        if self.spec.privacy.secure_aggregation:
            new, memory[_SUMMED_IMAGES] = self._never_summed(work)
            if not new:
                return Outcome(Payload(), Effort(0, 0, 0), work.memory)
            work = replace(work, examples=new, hold_out=None, finish_by=math.inf)
        outcome = super().sum_features(work)
        return replace(outcome, memory=Payload().with_extras(memory, _SUMMED_AT))

    def summed_examples(self, work: Assignment) -> Examples:
        """No hold-out is needed, as any image can be taken out of the head again."""
        return work.examples + work.hold_out if work.hold_out else work.examples

    def _never_summed(self, work: Assignment) -> tuple[Examples, Array]:
        """Those images, and the checksums of all that will then have been summed.

        If two groups' sums had images in common, their difference could show one device's.
        """
        examples = self.summed_examples(work)
        checksums = [zlib.crc32(image.data) for image in examples.batches(1)]
        earlier = work.memory.arrays[_SUMMED_IMAGES] if work.memory else np.empty((0, 2))
        known = earlier.astype(np.int64) @ (2**16, 1)
        return examples[~np.isin(checksums, known)], _halves(sorted({*checksums, *known}))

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


def _halves(numbers: Sequence[int]) -> Array:
    """A payload holds only float32, which is not exact for 32 bits."""
    return np.array([divmod(number, 2**16) for number in numbers], np.float32)
