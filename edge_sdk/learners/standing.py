"""Statistics of a frozen backbone. They suit every version, so the coordinator keeps them."""

import math
from dataclasses import replace

import numpy as np

from edge_sdk.learners.base import RoundRequest
from edge_sdk.learners.statistics import Statistics
from edge_sdk.learning.fit import FitConfig, FitResult, Metrics
from edge_sdk.state.saved import Kept, PendingUpdate
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.messages.protocol import ModelFacts
from fedfit_core.methods.batches import SUMS
from fedfit_core.methods.directions import CLASS_SUMS, PROJECTION, noisy_forms, projection_shape
from fedfit_core.privacy.noise import LARGEST_SUM, unit_steps


class StandingStatistics(Statistics):
    """Each update adds batches. None is held out, as a head can leave any sample out again."""

    can_withdraw = True

    def compute(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts
    ) -> FitResult | None:
        return self._batched(request, work, facts, request.images.labelled())

    def can_send(self, rung: int, most_bytes: float) -> bool:
        return True

    def has_new_samples(self, kept: Kept, fingerprint: str) -> bool:
        """With too few it still takes one round, so that quorums can count on it."""
        return kept.source is None or super().has_new_samples(kept, fingerprint)

    def is_up_to_date(self, kept: Kept, source: str) -> bool:
        return kept.source == source

    def is_lost(self, kept: Kept, standing_digest: str | None) -> bool:
        # What went into a masked sum may never enter another.
        may_resend = not (self.can_withdraw or self.spec.privacy.secure_aggregation)
        return may_resend and kept.digest not in (None, standing_digest)

    def after_forgetting(self, pending: PendingUpdate) -> PendingUpdate | None:
        return pending if pending.may_be_in_a_sum else None


class MaskedStatistics(StandingStatistics):
    """Each update adds only new samples, as a masked sum cannot be taken back.

    If two groups' sums had samples in common, their difference could show one device's.
    """

    can_withdraw = False

    def compute(
        self, request: RoundRequest, work: FitConfig, facts: ModelFacts
    ) -> FitResult | None:
        examples = request.images.labelled()
        return self._batched(request, replace(work, finish_by=math.inf), facts, examples)


class PrivateStatistics(StandingStatistics):
    """For differential privacy: one release, of sums that each sample can move only so far.

    Taking it back, or making another, would show that the samples had changed.
    """

    can_withdraw = False

    def compute(self, request: RoundRequest, work: FitConfig, facts: ModelFacts) -> FitResult:
        """Each group of near-copies, or recording, adds the mean of its samples.

        Stopping when time runs out would let one sample change what the others add.
        """
        extras, rung, link = work.global_model.split_off(PROJECTION)[1], work.task.rung, work.link
        form = TensorForm(PROJECTION, projection_shape(self.spec, rung))
        check_tensors(Payload().with_extras(extras, PROJECTION), {PROJECTION: form})
        backbone, examples = next(self._backbones(request, facts))[1], request.images.labelled()
        sums, began = np.zeros(noisy_forms(self.spec)[CLASS_SUMS].shape, np.int64), link.now()
        macs, share = self.spec.macs(self.spec.ladder[rung]), self.spec.privacy.count_share
        for group in np.unique(examples.groups):
            own, members = np.zeros_like(sums), examples[examples.groups == group]
            for place, label in enumerate(members.labels):
                link.checkpoint()
                features = backbone.features(members[place : place + 1])
                with np.errstate(all="ignore"):
                    own[label] += unit_steps(features @ extras[PROJECTION], share)[0]
                link.spend(1, macs)
            sums += np.sign(own) * (np.abs(own) // len(members))
        exact = {CLASS_SUMS: sums.clip(-LARGEST_SUM, LARGEST_SUM).astype(np.float32)}
        update = Payload(work.global_model.selection).with_extras(exact, SUMS)
        return FitResult(update, Metrics(0, 0, link.now() - began), images=len(examples))

    def has_new_samples(self, kept: Kept, fingerprint: str) -> bool:
        return not self.is_up_to_date(kept, "")

    def is_up_to_date(self, kept: Kept, source: str) -> bool:
        return bool(kept.digest or kept.source)

    def after_forgetting(self, pending: PendingUpdate) -> PendingUpdate:
        return pending

    def _sizes_from(self, rung: int) -> tuple[dict[str, int], ...]:
        return self.spec.ladder[rung : rung + 1]

    def _with_extras(self, head: Payload, rung: int) -> Payload:
        projection = np.ones(projection_shape(self.spec, rung), np.float32)
        return head.with_extras({PROJECTION: projection}, PROJECTION)


def summed_checksums(memory: Payload | None) -> set[int]:
    """Of the samples that a folder of format 2 has put into masked sums."""
    halves = memory.arrays.get("summed_images") if memory else None
    return set() if halves is None else set((halves.astype(np.int64) @ (2**16, 1)).tolist())
