"""Solve a head again from the fleet's statistics and all of this device's labels."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.examples import Examples
from fedfit_core.methods.statistics import (
    HeadStatistics,
    Matrix,
    Scatter,
    SolvedHead,
    prior_of,
    solve_head,
)
from fedfit_core.model.tensors import Array

_FOLDS = 5
_SAMPLES_AT_ONCE = 256
# The time of a solution grows with the square of these.
_MOST_FRAMES = 640
_SCALES, _SCALE_PENALTY = np.geomspace(0.25, 1, 13).tolist(), 2


class Own(NamedTuple):
    """The samples that the scatter is taken from, and that judge the head."""

    examples: Examples
    features: Array
    batches: NDArray[np.int64]
    """For each, a number that it shares with its batch. -1 if the fleet has not counted it."""


class Frames(NamedTuple):
    """Unlabelled samples. Each counts for every class, by the teacher's probability for it."""

    counts: Matrix
    sums: Matrix
    features: Array
    probabilities: Array
    """Both of those that the scatter is taken from."""

    @classmethod
    def of(
        cls, frames: Examples, probabilities: Array, read: Callable[[Examples], Array]
    ) -> "Frames":
        parts = [slice(at, at + _SAMPLES_AT_ONCE) for at in range(0, len(frames), _SAMPLES_AT_ONCE)]
        sums = np.sum([probabilities[one].T @ read(frames[one]) for one in parts], 0, np.float64)
        some = np.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES), dtype=np.int64)
        counts = probabilities.sum(axis=0, dtype=np.float64)
        return cls(counts, np.asarray(sums), read(frames[some]), probabilities[some])


class Unseen(NamedTuple):
    """Each sample's logits, from a head that it has not gone into."""

    logits: Array
    is_known: NDArray[np.bool_]
    """False if its class is then unknown."""


def untaught_head(classes: int, features: int) -> SolvedHead:
    shapes = ((classes, features), classes, (classes, features), classes, 3, features)
    weight, bias, *fit = (np.zeros(shape, np.float32) for shape in shapes)
    return SolvedHead(weight, bias, HeadStatistics(*fit))


class Refit:
    """`labelled` are all of the device's, and `read` gives their features."""

    def __init__(
        self,
        shared: SolvedHead,
        own: Own,
        labelled: Examples,
        read: Callable[[Examples], Array],
        untapped: int,
        frames: Frames | None = None,
    ) -> None:
        self._shared, self._own, self._untapped = shared, own, untapped
        self._weights, fit = own.examples.group_weights(), shared.fit
        self._squares, self._freedom = fit.squares.astype(np.float64), float(fit.constants[1])
        self._counts, self._sums = np.zeros(len(fit.counts)), np.zeros(fit.means.shape)
        weights = labelled.group_weights()
        for start in range(0, len(labelled), _SAMPLES_AT_ONCE):
            part = slice(start, start + _SAMPLES_AT_ONCE)
            np.add.at(self._counts, labelled.labels[part], weights[part])
            np.add.at(self._sums, labelled.labels[part], read(labelled[part]) * weights[part, None])
        self._frames = frames
        if frames:
            self._counts, self._sums = self._counts + frames.counts, self._sums + frames.sums

    def personal(self) -> tuple[SolvedHead, Unseen]:
        """It is no surer than its answers on samples that were left out deserve."""
        head = self._solved(np.zeros(len(self._weights), bool), is_personal=True)
        logits, is_known = self.unseen(is_personal=True)
        judged, labels = logits[is_known], self._own.examples.labels[is_known]
        right = judged[np.arange(len(labels)), labels]

        def loss(scale: float) -> float:
            losses = np.logaddexp.reduce(scale * judged, axis=1) - scale * right
            return float(self._weights[is_known] @ losses + _SCALE_PENALTY * np.log(scale) ** 2)

        scale = min(_SCALES, key=loss)
        calibrated = SolvedHead.of(scale * head.weight, scale * head.bias, head.fit)
        return calibrated, Unseen(scale * logits, is_known)

    def unseen(self, *, is_personal: bool) -> Unseen:
        examples, features, batches = self._own
        # A batch's samples are alike, so leaving all of them out would be too hard a test.
        _, firsts, groups = np.unique(examples.groups, return_index=True, return_inverse=True)
        folds = np.lexsort((batches[firsts], examples.labels[firsts])).argsort()[groups] % _FOLDS
        logits = np.zeros((len(folds), len(self._counts)), np.float32)
        is_known = np.zeros(len(folds), bool)
        for fold in np.unique(folds):
            head = self._solved(out := folds == fold, is_personal=is_personal)
            logits[out] = features[out] @ head.weight.T + head.bias
            is_known[out] = head.fit.counts[examples.labels[out]] > 0
        return Unseen(logits, is_known)

    def _solved(self, out: NDArray[np.bool_], *, is_personal: bool) -> SolvedHead:
        (examples, features, batches), fit = self._own, self._shared.fit
        # A sample that the fleet has counted is here twice, as it is from this device's own camera.
        counts = fit.counts + is_personal * self._counts
        sums = fit.means * fit.counts[:, None].astype(np.float64) + is_personal * self._sums
        times = (self._weights * (int(is_personal) + (batches >= 0)))[out]
        np.subtract.at(counts, examples.labels[out], times)
        np.subtract.at(sums, examples.labels[out], features[out] * times[:, None])
        if not (counts := np.where(counts > 0.5, counts, 0)).any():
            return untaught_head(*sums.shape)
        means, used = sums / counts.clip(0.5)[:, None], ~out & is_personal
        rows = (features[used] - means[examples.labels[used]]) * np.sqrt(self._weights[used, None])
        only_here = np.setdiff1d(examples.labels[used], np.flatnonzero(fit.counts))
        freedom = max(0, self._freedom + self._weights[used].sum() - len(only_here))
        if is_personal and (frames := self._frames):
            rows = np.concatenate([rows, frames.features - frames.probabilities @ means])
            freedom += len(frames.features)
        squares = self._squares + np.square(rows).sum(axis=0)
        rows = np.concatenate([self._fleet_rows(out, prior_of(squares, freedom)), rows])
        scatter = Scatter.of_rows(rows, squares, freedom)
        return SolvedHead.of(*solve_head(counts, means, scatter, self._untapped))

    def _fleet_rows(self, out: NDArray[np.bool_], prior: Matrix) -> Matrix:
        batches, shared = self._own.batches, self._shared
        if np.count_nonzero(shared.fit.counts) < 2:
            return np.zeros((0, len(prior)))
        touched = np.isin(batches, batches[out & (batches >= 0)])
        if self._squares.any():
            prior = prior_of(self._squares, self._freedom)
        others = shared.implied_rows(prior, self._residuals(touched))
        return np.concatenate([others, self._residuals(touched & ~out)])

    def _residuals(self, which: NDArray[np.bool_]) -> Matrix:
        """Of the batches that these samples make up."""
        examples, features, batches = self._own
        rows = [np.zeros((0, features.shape[1]))]
        for batch in np.unique(batches[which]):
            weights = self._weights[own := which & (batches == batch)]
            offsets = features[own] - self._shared.fit.means[examples.labels[own]]
            rows.append((weights @ offsets / np.sqrt(weights.sum()))[None])
        return np.concatenate(rows)
