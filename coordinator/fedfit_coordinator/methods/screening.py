"""Find the devices whose labels contradict the others'.

A holding is what one device has of one class. Each has one vote, however many samples it holds.
"""

from statistics import median_low
from typing import NamedTuple

import numpy as np

from fedfit_coordinator.store.batches import OUT_OF_RANGE
from fedfit_core.messages.batches import LEAST_SAMPLES
from fedfit_core.methods.batches import Batches
from fedfit_core.model.tensors import Array

_LEAST_WITNESSES = 2
# How far a holding has to lie towards the other class: as a share of the way, and in times the
# usual spread of holdings along it.
_MOST_OF_THE_WAY, _SPREADS = 0.65, 4.5
# Another camera moves a holding away from all classes. A wrong label brings it this much closer to
# one, in squared distance.
_CLEARLY_CLOSER = 1.8
_NEARLY_AS_CLEAR = 0.7
# With more holders than this, one of them hardly moves its class's mean.
_MANY = 8
_MOST_PASSES, _MOST_PEERS = 8, 512


class Holding(NamedTuple):
    device_id: int
    label: int


class Holdings:
    def __init__(self, rung: int) -> None:
        self._rung, self._counts, self._sums = rung, dict[Holding, int](), dict[Holding, Array]()

    def add(self, device_ids: list[int], batches: Batches, sign: int = 1) -> None:
        columns = (batches.labels.tolist(), batches.counts.tolist(), batches.means[self._rung])
        for device_id, label, count, mean in zip(device_ids, *columns, strict=True):
            key = Holding(device_id, label)
            self._counts[key] = self._counts.get(key, 0) + sign * count
            self._sums[key] = self._sums.get(key, 0) + sign * count * mean
            if not self._counts[key]:
                del self._counts[key], self._sums[key]

    def contradictions(self, clip: float) -> dict[Holding, int]:
        """Each with the class that it looks like. `clip` is the policy's."""
        if not (keys := sorted(self._counts, key=lambda key: key.label)):
            return {}
        counts = np.array([self._counts[key] for key in keys], np.float32)
        means = np.array([self._sums[key] for key in keys])
        means /= counts[:, None]
        sizes = np.sqrt(np.einsum("ij,ij->i", means, means, dtype=float))
        by_device = {key.device_id: size for key, size in zip(keys, sizes, strict=True)}
        is_out = sizes > (clip * median_low(by_device.values()) or np.inf)
        found = {key: OUT_OF_RANGE for key, out in zip(keys, is_out, strict=True) if out}
        some = means[np.flatnonzero(~is_out)[:: 1 + len(keys) // _MOST_PEERS]]
        means -= some.mean(axis=0)
        means /= np.sqrt(some.var(axis=0) + some.var(axis=0).mean() + 1e-30)
        for _ in range(_MOST_PASSES):
            left = [place for place, key in enumerate(keys) if key not in found]
            own = means[left] if found else means
            if not (worst := _Jury([keys[one] for one in left], counts[left], own).worst()):
                break
            found |= worst
        return found


class _Jury:
    """The holdings are in the order of their classes."""

    def __init__(self, keys: list[Holding], counts: Array, means: Array) -> None:
        self._keys, self._counts, self._means = keys, counts, means
        self._places = {key: place for place, key in enumerate(keys)}
        self._device_ids, self._labels = np.array(keys).T
        classes, starts, holders = np.unique(self._labels, return_index=True, return_counts=True)
        sums = [
            means[start:][:count].sum(axis=0) for start, count in zip(starts, holders, strict=True)
        ]
        self._classes, self._usual_count = classes.tolist(), float(np.median(counts))
        self._sums = dict(zip(self._classes, sums, strict=True))
        self._holders = dict(zip(self._classes, holders.tolist(), strict=True))
        self._centres = np.array(sums) / holders[:, None].astype(np.float32)

    def worst(self) -> dict[Holding, int]:
        """A wrong holding makes honest ones look wrong too, so only the clearest cases."""
        gaps = np.square(self._centres).sum(axis=1) - 2 * self._means @ self._centres.T
        cases, best = [], dict.fromkeys(self._classes, 0.0)
        for key, order in zip(self._keys, gaps.argsort(axis=1)[:, :2].tolist(), strict=True):
            rivals = [self._classes[one] for one in order if self._classes[one] != key.label]
            is_clear = self._classes[order[0]] == key.label and self._holders[key.label] > _MANY
            if rivals and not is_clear and (score := self._evidence(key, rivals[0])):
                cases.append((key, rivals[0], score))
                best[key.label] = max(best[key.label], score)
        return {
            key: rival
            for key, rival, score in cases
            if score > _NEARLY_AS_CLEAR * max(best[key.label], best[rival])
        }

    def _evidence(self, key: Holding, rival: int) -> float:
        """How far it lies towards the rival class. 0 unless that is beyond doubt."""
        twin, mean = Holding(key.device_id, rival), self._means[self._places[key]]
        (witnesses, own), (others, other) = self._without(key), self._without(twin)
        axis = other - own
        if witnesses < _LEAST_WITNESSES or not others or not (length := float(axis @ axis)):
            return 0
        if (share := float((mean - own) @ axis) / length) <= _MOST_OF_THE_WAY:
            return 0
        is_closer = np.square(mean - own).sum() > _CLEARLY_CLOSER * np.square(mean - other).sum()
        # One batch of hard cases can do that too.
        is_closer &= self._counts[self._places[key]] >= 2 * LEAST_SAMPLES
        is_swapped = twin in self._places and (
            (other - self._means[self._places[twin]]) @ axis > _MOST_OF_THE_WAY * length
        )
        is_certain = (is_closer or is_swapped) and (
            min(1, share) * length > _SPREADS * self._spread(key, axis)
        )
        return share * length**0.5 if is_certain else 0

    def _without(self, key: Holding) -> tuple[int, Array]:
        """The other devices that hold its class, and their mean."""
        count, total = self._holders[key.label], self._sums[key.label]
        if key in self._places:
            count, total = count - 1, total - self._means[self._places[key]]
        return count, total / max(1, count)

    def _spread(self, key: Holding, axis: Array) -> float:
        """From one holding of a class to the next, so that a wrong one spoils only two steps."""
        peers = np.flatnonzero(self._device_ids != key.device_id)
        peers = peers[:: 1 + len(peers) // _MOST_PEERS]
        steps = np.abs(np.diff(self._means[peers] @ axis))[np.diff(self._labels[peers]) == 0]
        scarcity = max(1, self._usual_count / float(self._counts[self._places[key]]))
        return float(scarcity**0.5 * np.median(steps)) if len(steps) else np.inf
