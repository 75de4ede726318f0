"""Solve each rung's head from the devices' statistics."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_coordinator.store.records import Update
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods.statistics import (
    FeatureStatistics,
    HeadStatistics,
    Matrix,
    solve_head,
    summed_rungs,
)
from fedfit_core.model.repairs import feature_lift, repair_name
from fedfit_core.model.tensors import Array, Arrays

# An image that only a smaller rung has seen counts this much: its features here are a guess.
_GUESS_WEIGHT = 0.5
# The guess comes from repairs that were fitted to the backbone as it began. Once that is trained, a
# rung with more images of its own than this is better off trusting those.
_FEW_IMAGES = 120
_NO_SPREAD = 1e-3


class SolvedHead(NamedTuple):
    weight: Array
    bias: Array
    fit: HeadStatistics

    @classmethod
    def of(
        cls, weight: NDArray[Any], bias: NDArray[Any], fit: HeadStatistics, untaught_handicap: float
    ) -> "SolvedHead":
        """An untaught class's logit stays so far behind the mean of the others'."""
        taught = fit.counts > 0
        weight[~taught] = weight[taught].mean(axis=0)
        bias[~taught] = bias[taught].mean() - untaught_handicap
        return cls(weight.astype(np.float32), bias.astype(np.float32), fit)


class HeadSolver:
    """Running sums, so memory does not grow with the number of devices."""

    def __init__(
        self,
        spec: FederationSpec,
        repairs: Arrays,
        updates: Iterable[Update],
        *,
        is_trained: bool = False,
    ) -> None:
        self._spec, self._repairs = spec, repairs
        self._is_trained = is_trained
        self._totals: dict[int, FeatureStatistics] = {}
        self._largest: dict[int, FeatureStatistics] = {}
        """Each device counts only under the largest rung that it ran."""
        self._paired: dict[tuple[int, int], Matrix] = {}
        """The sum of all features, by the devices' largest rung and the one that was run."""
        for update in updates:
            self._add(update)

    @property
    def counts(self) -> Matrix:
        """Of each class, over all devices."""
        return sum(
            (one.counts for one in self._largest.values()), np.zeros(len(self._spec.classes))
        )

    def _add(self, update: Update) -> None:
        rungs = summed_rungs(update.payload.arrays, len(self._spec.ladder))
        for rung in rungs:
            sums = FeatureStatistics.unpack(update.payload.arrays, rung)
            pair = (rungs[0], rung)
            self._paired[pair] = self._paired.get(pair, 0) + update.weight * sums.sums.sum(axis=0)
            for totals in (self._totals, self._largest)[: 1 + (rung == rungs[0])]:
                totals.setdefault(rung, FeatureStatistics.empty(*sums.sums.shape)).add(
                    sums, update.weight
                )

    def heads(self, untaught_handicap: float) -> Mapping[int, SolvedHead]:
        """For each rung that a device has run."""
        solved = {
            rung: solve_head(self._with_smaller_devices(rung), self.counts) for rung in self._totals
        }
        return {rung: SolvedHead.of(*head, untaught_handicap) for rung, head in solved.items()}

    def _with_smaller_devices(self, rung: int) -> FeatureStatistics:
        """Or this rung would not know the classes that only they have."""
        measured = self._totals[rung]
        total = FeatureStatistics.empty(*measured.sums.shape)
        total.add(measured)
        weight = _GUESS_WEIGHT
        if self._is_trained:
            weight *= min(1, _FEW_IMAGES / measured.images) ** 2
        for smaller in sorted(own for own in self._largest if own > rung):
            # This rung's devices ran the smaller one too, which shows how the two differ.
            paired = sum(
                one for (own, at), one in self._paired.items() if own <= rung and at == smaller
            )
            lift = self._lift(smaller, rung)
            # Features of fewer pixels vary more.
            spread = self._totals[smaller].mapped(lift, np.zeros(lift.shape[1])).spread
            if measured.spread > _NO_SPREAD < spread:
                lift = lift * np.clip(measured.spread / spread, 0.5, 2)
            shift = (measured.sums.sum(axis=0) - paired @ lift) / measured.images
            total.add(self._largest[smaller].mapped(lift, shift), weight)
        return total

    def _lift(self, smaller: int, rung: int) -> Matrix:
        """From the smaller rung's features to a guess at this one's."""
        blueprint, ladder = self._spec.blueprint, self._spec.ladder
        to_full = feature_lift(blueprint, ladder[smaller], self._repairs.get(repair_name(smaller)))
        return np.asarray(to_full @ feature_lift(blueprint, ladder[rung], None).T, np.float64)
