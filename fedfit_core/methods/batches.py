"""Batches, which are all that a device sends of its features.

A batch is the mean of at least four different samples of one class, at each rung that was run.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.formats.wire import TensorForm
from fedfit_core.messages.batches import LEAST_SAMPLES, MOST_BATCHES
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods.statistics import features_at
from fedfit_core.model.tensors import Array, Arrays, rung_tensor
from fedfit_core.options import MOST_RUNGS
from fedfit_core.support.errors import FormatError

SUMS = "sums"
"""The kind of tensor that holds statistics of features."""
LABELS, COUNTS, MEANS = "labels", "counts", "means"

# A masked update has room for so many batches in all, and for so many of one class.
_SLOTS, _SLOTS_A_CLASS = 128, 24


class Batches(NamedTuple):
    labels: NDArray[np.int64]
    counts: NDArray[np.int64]
    means: Mapping[int, Array]
    """By rung, with a row for each batch."""

    @classmethod
    def unpack(cls, arrays: Arrays) -> "Batches":
        labels, counts = (arrays[name].astype(np.int64) for name in (LABELS, COUNTS))
        return cls(labels, counts, by_rung(arrays, MEANS))

    @classmethod
    def from_slots(cls, arrays: Arrays) -> "Batches":
        """Each slot of a masked sum is one larger batch."""
        counts = np.rint(arrays[COUNTS]).astype(np.int64)
        filled = np.nonzero(counts > 0)
        means = {
            rung: (sums[filled] / counts[filled][:, None]).astype(np.float32)
            for rung, sums in by_rung(arrays, SUMS).items()
        }
        return cls(filled[0], counts[filled], means)

    def pack(self) -> Arrays:
        named = {rung_tensor(rung, MEANS): means for rung, means in self.means.items()}
        return named | {name: getattr(self, name).astype(np.float32) for name in (LABELS, COUNTS)}

    def in_slots(self, classes: int) -> Arrays:
        """As sums of one shape for every device. All fill a class's slots in the same order, so
        that each slot mixes as many devices as it can."""
        order = np.argsort(self.labels, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(self.labels[order], self.labels[order])
        slots = _slots_a_class(classes)
        places = (self.labels, turns[np.argsort(order)] % slots)
        parts = {rung_tensor(r, SUMS): one * self.counts[:, None] for r, one in self.means.items()}
        arrays: Arrays = {}
        for name, rows in (*parts.items(), (COUNTS, self.counts)):
            arrays[name] = np.zeros((classes, slots, *rows.shape[1:]), np.float32)
            np.add.at(arrays[name], places, rows)
        return arrays

    def numbered(self, class_numbers: Sequence[int]) -> "Batches":
        """Labelled by their classes' numbers, which no change of the classes alters."""
        return self._replace(labels=np.array(class_numbers)[self.labels])

    def for_sending(self, spec: FederationSpec) -> "Batches":
        """The teacher's rungs leave out the features that the full CNN's rung has."""
        means = {rung: rows[:, : _sent_features(spec, rung)] for rung, rows in self.means.items()}
        return self._replace(means=means)

    def joined(self, spec: FederationSpec) -> "Batches":
        """With those features again."""
        means = dict(self.means)
        for rung in range(min(means), spec.full_rung):
            lacking = features_at(spec, spec.ladder[rung]) - means[rung].shape[1]
            means[rung] = np.hstack([means[rung], means[spec.full_rung][:, -lacking:]])
        return self._replace(means=means)

    def only(self, which: NDArray[np.bool_] | slice) -> "Batches":
        means = {rung: rows[which] for rung, rows in self.means.items()}
        return Batches(self.labels[which], self.counts[which], means)

    @property
    def size(self) -> float:
        """The root mean square of the features, at the rung where that is largest."""
        return max(
            float(np.sqrt(np.square(one, dtype=float).mean())) for one in self.means.values()
        )

    def check(self, classes: int, most_samples: int) -> None:
        if not 0 <= self.labels.min() <= self.labels.max() < classes:
            raise FormatError("it has a batch of an unknown class")
        if self.counts.min() < LEAST_SAMPLES:
            raise FormatError(f"it has a batch of fewer than {LEAST_SAMPLES} samples")
        if self.counts.sum() > most_samples:
            raise FormatError(f"it counts {self.counts.sum()} samples, and reports {most_samples}")


def by_rung(arrays: Arrays, part: str) -> dict[int, Array]:
    named = {rung: rung_tensor(rung, part) for rung in range(MOST_RUNGS)}
    return {rung: arrays[name] for rung, name in named.items() if name in arrays}


def batch_forms(
    spec: FederationSpec, rung: int, count: int = MOST_BATCHES
) -> dict[str, TensorForm]:
    """A device runs its own rung and every smaller one."""
    return _forms(spec, rung, MEANS, (count,)) | {LABELS: TensorForm(SUMS, (count,))}


def slot_forms(spec: FederationSpec, rung: int) -> dict[str, TensorForm]:
    return _forms(spec, rung, SUMS, (len(spec.classes), _slots_a_class(len(spec.classes))))


def _forms(
    spec: FederationSpec, first: int, part: str, rows: tuple[int, ...]
) -> dict[str, TensorForm]:
    return {COUNTS: TensorForm(SUMS, rows)} | {
        rung_tensor(rung, part): TensorForm(SUMS, (*rows, _sent_features(spec, rung)))
        for rung in range(first, len(spec.ladder))
    }


def _sent_features(spec: FederationSpec, rung: int) -> int:
    return features_at(spec, spec.ladder[rung], taps=rung >= spec.full_rung)


def _slots_a_class(classes: int) -> int:
    return max(1, min(_SLOTS_A_CLASS, _SLOTS // classes))
