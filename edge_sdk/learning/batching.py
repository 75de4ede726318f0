"""Deal samples into batches, so that nothing which is ever sent describes a single one."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from edge_sdk.data.examples import Examples, Indices
from edge_sdk.state.batch_ledger import tags_of
from fedfit_core.messages.batches import LEAST_SAMPLES, MOST_COPIES, Members
from fedfit_core.model.tensors import Array

LARGEST_SHARE = 0.4
"""Of one sample in the best blend of batches. One of four has 0.25, and one that is alone has 1."""

# Past this many batches in one update, they grow. Larger ones say less about the scatter.
_USUAL_MOST_BATCHES = 512
_SAMPLES_AT_ONCE = 64
# Of a sample's usual squared distance from its class's mean. Closer than this to its batch's
# mean, it is among its own copies.
_TOO_CLOSE = 0.2
_TRIES = 24


class Sample(NamedTuple):
    """With its near-copies."""

    tags: tuple[int, ...]
    places: Indices


class Batch(NamedTuple):
    label: int
    samples: list[Sample]
    mean: Array

    @property
    def members(self) -> Members:
        return tuple(sample.tags for sample in self.samples)


@dataclass(frozen=True)
class History:
    secret: str = ""
    sent: Sequence[Members] = ()
    whole_classes: Sequence[Members] = ()
    """Whose sums an earlier release has sent."""
    covered: Collection[int] = frozenset()
    """The tags in batches that need not be sent again."""


def free_samples(examples: Examples, history: History) -> dict[int, list[Sample]]:
    """By label. One that lies in two classes counts for the first."""
    checksums, groups = examples.checksums, dict[int, list[int]]()
    tags, seen = tags_of(history.secret, checksums), set[int]()
    # A checksum is as good as random, and the same in any folder.
    for place in np.lexsort((examples.labels, np.array(checksums))).tolist():
        if tags[place] not in seen:
            seen.add(tags[place])
            groups.setdefault(examples.groups[place], []).append(place)
    free: dict[int, list[Sample]] = {}
    for places in groups.values():
        sample = Sample(tuple(tags[place] for place in places), np.array(places))
        if not any(tag in history.covered for tag in sample.tags):
            free.setdefault(int(examples.labels[places[0]]), []).append(sample)
    return free


def form_batches(
    examples: Examples, history: History, most: int, features: Callable[[Indices], Array]
) -> Iterator[Batch]:
    """The classes take turns, so that the caller can stop at any time."""
    free = free_samples(examples, history)
    dealer = _Dealer(free, history, features)
    room = max(1, min(most, _USUAL_MOST_BATCHES) - len(free))
    size = max(LEAST_SAMPLES, math.ceil(sum(map(len, free.values())) / room))
    turns = zip_longest(*(dealer.deal(label, size) for label in sorted(free)))
    return filter(None, chain.from_iterable(turns))


def mean_of(samples: Sequence[Sample], features: Callable[[Indices], Array]) -> Array:
    return np.asarray(_rows(samples, features).mean(axis=0))


def _rows(samples: Sequence[Sample], features: Callable[[Indices], Array]) -> Array:
    sizes = np.array([len(sample.places) for sample in samples])
    rows = features(np.concatenate([sample.places for sample in samples]))
    return np.asarray(np.add.reduceat(rows, sizes.cumsum() - sizes) / sizes[:, None], np.float32)


class _Dealer:
    def __init__(
        self,
        free: Mapping[int, list[Sample]],
        history: History,
        features: Callable[[Indices], Array],
    ) -> None:
        self._free, self._features = free, features
        self._places = {
            tag: (label, place)
            for label, samples in free.items()
            for sample in samples
            for tag, place in zip(sample.tags, sample.places.tolist(), strict=True)
        }
        self._names = {
            tag: sample.tags[0]
            for samples in free.values()
            for sample in samples
            for tag in sample.tags
        }
        sent = (*history.whole_classes, *history.sent)
        self._exposure = Exposure([self._named(members) for members in sent], self._names.values())
        self._repeatable: dict[int, list[Members]] = {}
        for members in reversed(history.sent):
            labels = {self._places.get(tag, (-1,))[0] for copies in members for tag in copies}
            if len(labels) == 1 and len(set(self._named(members))) == len(members) >= LEAST_SAMPLES:
                self._repeatable.setdefault(labels.pop(), []).append(members)

    def deal(self, label: int, size: int) -> Iterator[Batch]:
        left = {sample.tags[0]: _thinned(sample) for sample in self._free[label]}
        # Sending a batch again tells nothing new.
        for members in self._repeatable.get(label, ()):
            if all(name in left for name in self._named(members)):
                for name in self._named(members):
                    del left[name]
                found = ([self._places[tag][1] for tag in copies] for copies in members)
                again = list(map(Sample, members, map(np.array, found)))
                yield Batch(label, again, mean_of(again, self._features))
        samples, refused = list(left.values()), list[Sample]()
        for part in _split(np.arange(len(samples)), max(size, _SAMPLES_AT_ONCE // 2)):
            rows = _rows(own := [samples[place] for place in part], self._features)
            for places in _alike(rows, size):
                chosen = [own[place] for place in places]
                if self._admits(chosen):
                    yield Batch(label, chosen, rows[places].mean(axis=0))
                else:
                    refused += chosen
        yield from self._mixed(label, refused, size)

    def _mixed(self, label: int, samples: list[Sample], size: int) -> Iterator[Batch]:
        """Samples that were sent together before may go again with other companions."""
        rng = np.random.default_rng(len(samples))
        for turn in range(_TRIES):
            order = rng.permutation(len(samples))
            # One that can go with no others must not hold back the rest.
            order = order[turn % 2 * (len(order) % LEAST_SAMPLES) :]
            taken = set[int]()
            for places in _split(order, size):
                if self._admits(chosen := [samples[place] for place in places]):
                    taken.update(places.tolist())
                    yield Batch(label, chosen, mean_of(chosen, self._features))
            samples = [sample for place, sample in enumerate(samples) if place not in taken]

    def _admits(self, samples: list[Sample]) -> bool:
        return self._exposure.admits(self._named(tuple(sample.tags for sample in samples)))

    def _named(self, members: Members) -> list[int]:
        """One name for each sample, whichever of its near-copies was sent."""
        return [
            next((self._names[tag] for tag in copies if tag in self._names), copies[0])
            for copies in members
        ]


class Exposure:
    """How well any blend of the batches can stand for one sample: its leverage in their span."""

    def __init__(self, sent: Sequence[Sequence[int]], wanted: Collection[int]) -> None:
        """Only batches that overlap the `wanted` samples matter, at any remove."""
        names, rows, left = set(wanted), list[Sequence[int]](), list(sent)
        while touching := [batch for batch in left if not names.isdisjoint(batch)]:
            left = [batch for batch in left if names.isdisjoint(batch)]
            rows += touching
            names.update(*touching)
        self._columns = {name: column for column, name in enumerate(names)}
        self._basis, self._shares = np.zeros((0, len(names))), np.zeros(len(names))
        for batch in rows:
            self._add(self._news(batch))

    def admits(self, batch: Sequence[int]) -> bool:
        """If so, it counts as sent."""
        if not self._shares[[self._columns[name] for name in batch]].any():
            return True
        news = self._news(batch)
        if ((self._shares + news**2 > LARGEST_SHARE + 1e-9) & (news**2 > 1e-9)).any():
            return False
        self._add(news)
        return True

    def _news(self, batch: Sequence[int]) -> np.ndarray:
        """The direction that it adds to the span."""
        row = np.bincount([self._columns[name] for name in batch], minlength=len(self._columns))
        rest = row - self._basis @ row @ self._basis
        return np.asarray(rest / length if (length := np.linalg.norm(rest)) > 1e-6 else 0 * rest)

    def _add(self, news: np.ndarray) -> None:
        self._basis, self._shares = np.vstack([self._basis, news]), self._shares + news**2


def _thinned(sample: Sample) -> Sample:
    return Sample(sample.tags[:MOST_COPIES], sample.places[:MOST_COPIES])


def _split(places: Indices, size: int) -> list[Indices]:
    """Into parts of at least that size, or into one that is large enough for a batch."""
    parts = np.array_split(places, max(1, len(places) // size))
    return parts if len(places) >= LEAST_SAMPLES else []


def _alike(rows: Array, size: int) -> list[Indices]:
    """The means of alike samples keep more of their class's scatter than random ones do.

    Where that would bring copies together, such as one photo's crops, the order is left as it is.
    """

    def halved(places: Indices) -> list[Indices]:
        if len(places) < 2 * size:
            return [places]
        centred = rows[places] - rows[places].mean(axis=0)
        order = places[np.argsort(np.linalg.eigh(centred @ centred.T)[1][:, -1])]
        half = len(places) // size // 2 * size
        return halved(order[:half]) + halved(order[half:])

    def squares(own: Array) -> Array:
        return np.asarray(np.square(own - own.mean(axis=0)).sum(axis=1))

    parts = halved(everything := np.arange(len(rows)))
    closest = min(squares(rows[places]).min() for places in parts)
    return parts if closest >= _TOO_CLOSE * squares(rows).mean() else _split(everything, size)
