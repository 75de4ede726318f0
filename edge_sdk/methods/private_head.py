"""Device half of `head` under differential privacy. The ledger adds the noise to its sums."""

import numpy as np

from edge_sdk.data.examples import Examples
from edge_sdk.methods import Assignment, DeviceHalf, Effort, Outcome
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.methods.directions import CLASS_SUMS, PROJECTION, projection_shape
from fedfit_core.methods.head import CAUTION, HeadSettings
from fedfit_core.methods.sums import SUMS
from fedfit_core.model.folding import fold
from fedfit_core.model.tensors import Array, Widths
from fedfit_core.privacy.noise import LARGEST_SUM, unit_steps


class PrivateHeadDevice(DeviceHalf[HeadSettings]):
    def sum_features(self, work: Assignment) -> Outcome:
        """Every labelled image counts, alone and in full. Weighing near-copies, or stopping when
        time runs out, would let one image change what the others add."""
        from fedfit_export.intermediates import open_intermediates

        weights, extras = work.offer.split_off(PROJECTION)
        form = TensorForm(PROJECTION, projection_shape(self.spec, work.task.rung))
        check_tensors(Payload().with_extras(extras, PROJECTION), {PROJECTION: form})
        folded, link = fold(self.model_from(weights)), work.link
        read = open_intermediates(folded, folded.blueprint.head.inputs, work.threads)
        examples = work.examples + work.hold_out if work.hold_out else work.examples
        sums, began = np.zeros((len(self.spec.classes), form.shape[1]), np.int64), link.now()
        # One at a time, as even a product's rounding can depend on the size of its batch.
        for image, label in zip(examples.batches(1), examples.labels, strict=True):
            link.checkpoint()
            with np.errstate(all="ignore"):
                sums[label] += unit_steps(read(image)[0] @ extras[PROJECTION])[0]
            link.spend(1, folded.layout.macs())
        exact = {CLASS_SUMS: sums.clip(-LARGEST_SUM, LARGEST_SUM).astype(np.float32)}
        update = Payload(weights.selection).with_extras(exact, SUMS)
        return Outcome(update, Effort(0, 0, link.now() - began), images=len(examples))

    def stand_in(self, widths: Widths) -> Payload:
        projection = np.ones(projection_shape(self.spec, self.spec.rung_around(widths)), np.float32)
        return self.served_stand_in(widths).with_extras({PROJECTION: projection}, PROJECTION)

    def logit_offset(self, examples: Examples) -> Array:
        return np.float32(CAUTION) * self.solved_head_prior(examples)
