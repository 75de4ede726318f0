"""Statistics of a frozen backbone. They suit every version, so the coordinator keeps them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_sdk.learners.base import RoundRequest
from edge_sdk.learners.statistics import Statistics
from edge_sdk.learning.fit import FitConfig, FitResult, Metrics
from edge_sdk.state.batch_ledger import tags_in, tags_of
from edge_sdk.state.saved import Kept, PendingUpdate
from fedfit_core.formats.wire import Payload, TensorForm, check_tensors
from fedfit_core.messages.protocol import ModelFacts
from fedfit_core.methods.batches import SUMS
from fedfit_core.methods.directions import CLASS_SUMS, PROJECTION, projection_shape
from fedfit_core.model.tensors import Array
from fedfit_core.privacy.noise import LARGEST_SUM, unit_steps

_SUMMED_AT, _SUMMED_IMAGES = "summed_at", "summed_images"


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
        if self.can_withdraw:
            return False
        # Under masks, sending everything again would count twice whatever it still has.
        has_some = self.spec.privacy.secure_aggregation and standing_digest is not None
        return kept.digest not in (None, standing_digest) and not has_some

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
        examples, secret = request.images.labelled(), request.history.secret
        known = summed_checksums(work.memory)
        request = replace(
            request, history=replace(request.history, covered=set(tags_of(secret, known)))
        )
        if not (
            outcome := self._batched(request, replace(work, finish_by=math.inf), facts, examples)
        ):
            return None
        sent, checksums = tags_in(outcome.batches), examples.checksums
        known |= {
            one
            for one, tag in zip(checksums, tags_of(secret, checksums), strict=True)
            if tag in sent
        }
        summed = {_SUMMED_AT: _halves([facts.version])[0], _SUMMED_IMAGES: _halves(sorted(known))}
        return replace(outcome, memory=Payload().with_extras(summed, _SUMMED_AT))


class PrivateStatistics(StandingStatistics):
    """For differential privacy: one release, of sums that each sample can move only so far.

    Taking it back, or making another, would show that the samples had changed.
    """

    can_withdraw = False

    def compute(self, request: RoundRequest, work: FitConfig, facts: ModelFacts) -> FitResult:
        """Every labelled sample counts, alone and in full. Weighing near-copies, or stopping when
        time runs out, would let one sample change what the others add."""
        extras, rung, link = work.global_model.split_off(PROJECTION)[1], work.task.rung, work.link
        form = TensorForm(PROJECTION, projection_shape(self.spec, rung))
        check_tensors(Payload().with_extras(extras, PROJECTION), {PROJECTION: form})
        backbone, examples = next(self._backbones(request, facts))[1], request.images.labelled()
        sums, began = np.zeros((len(self.spec.classes), form.shape[1]), np.int64), link.now()
        macs = self.spec.macs(self.spec.ladder[rung])
        for place, label in enumerate(examples.labels):
            link.checkpoint()
            features = backbone.features(examples[place : place + 1])
            with np.errstate(all="ignore"):
                sums[label] += unit_steps(features @ extras[PROJECTION])[0]
            link.spend(1, macs)
        exact = {CLASS_SUMS: sums.clip(-LARGEST_SUM, LARGEST_SUM).astype(np.float32)}
        update = Payload(work.global_model.selection).with_extras(exact, SUMS)
        return FitResult(update, Metrics(0, 0, link.now() - began), images=len(examples))

    def has_new_samples(self, kept: Kept, fingerprint: str) -> bool:
        return not kept.digest

    def is_up_to_date(self, kept: Kept, source: str) -> bool:
        return bool(kept.digest)

    def after_forgetting(self, pending: PendingUpdate) -> PendingUpdate:
        return pending

    def _sizes_from(self, rung: int) -> tuple[dict[str, int], ...]:
        return self.spec.ladder[rung : rung + 1]

    def _with_extras(self, head: Payload, rung: int) -> Payload:
        projection = np.ones(projection_shape(self.spec, rung), np.float32)
        return head.with_extras({PROJECTION: projection}, PROJECTION)


def is_counted_in(version: int, memory: Payload | None) -> bool:
    """Whether that version's head was solved from this device's statistics too."""
    return memory is not None and divmod(version, 2**16) > tuple(memory.arrays[_SUMMED_AT])


def summed_checksums(memory: Payload | None) -> set[int]:
    """Of the samples that have gone into a masked sum."""
    halves = memory.arrays.get(_SUMMED_IMAGES) if memory else None
    return set() if halves is None else set((halves.astype(np.int64) @ (2**16, 1)).tolist())


def _halves(numbers: Sequence[int]) -> Array:
    """A payload holds only float32, which is not exact for 32 bits."""
    return np.array([divmod(number, 2**16) for number in numbers], np.float32)
