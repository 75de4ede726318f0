"""Server half of `head`: the backbone never changes, and each rung's head is solved afresh."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.batches import by_rung
from fedfit_core.methods.directions import (
    CLASS_SUMS,
    NOISE,
    NOISE_PARTS,
    PROJECTION,
    blind_projection,
    class_weights,
    noisy_forms,
    projection_name,
)
from fedfit_core.methods.head import HeadSettings
from fedfit_core.methods.statistics import (
    FIT,
    UNTAUGHT_HANDICAP,
    HeadStatistics,
    Matrix,
    SolvedHead,
)
from fedfit_core.model.class_rows import ClassRows, head_tensors
from fedfit_core.model.slicing import Selection
from fedfit_core.model.tensors import Array, Arrays, Widths, rung_tensor
from fedfit_core.privacy.noise import ENOUGH_SIGNAL, GRID, deviation_for, photos_needed
from fedfit_core.support.wording import some_of

_PARTS = ("weight", "bias", *HeadStatistics._fields)

# Pure noise passes this for one class in 400.
_SURE_DEVIATIONS = 2.8


class HeadServer(ServerHalf[HeadSettings]):
    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload = self.sliced(state, widths)
        if (head := heads_in(state.extras).get(self.spec.rung_around(widths))) is None:
            return payload
        payload.arrays.update(zip(head_tensors(self.spec.blueprint), head[:2], strict=True))
        return payload.with_extras(head.fit._asdict(), FIT)

    def carried_extras(self, extras: Arrays, rows: ClassRows) -> Arrays:
        heads = {}
        for rung, head in heads_in(extras).items():
            weight, bias, means, counts = map(rows.with_zeros, (*head[:2], *head.fit[:2]))
            if counts.any():
                fit = head.fit._replace(means=means, counts=counts)
                heads[rung] = SolvedHead.of(weight, bias, fit)
        return as_extras(heads)

    def rounds_trained(
        self, state: SharedState, before: Sequence[int], rungs: Iterable[int]
    ) -> list[int]:
        """A rung is as good as any other for as long as some device's batches stand for it."""
        solved = heads_in(state.extras)
        return [(max(before) + 1) * (rung in solved) for rung in range(len(before))]


def as_extras(heads: Mapping[int, SolvedHead]) -> Arrays:
    return {
        rung_tensor(rung, name): array
        for rung, (weight, bias, fit) in heads.items()
        for name, array in zip(_PARTS, (weight, bias, *fit), strict=True)
    }


def heads_in(extras: Arrays) -> dict[int, SolvedHead]:
    heads = {}
    for rung, weight in by_rung(extras, "weight").items():
        # One that was solved from second moments has no squares.
        bias, *fit = (extras.get(rung_tensor(rung, name), 0 * weight[0]) for name in _PARTS[1:])
        heads[rung] = SolvedHead(weight, bias, HeadStatistics(*fit))
    return heads


class PrivateHeadServer(ServerHalf[HeadSettings]):
    """Under differential privacy, a class is the direction of its noisy sum."""

    offers_alike = True

    def offer(
        self,
        state: SharedState,
        widths: Widths,
        previous: Selection | None,
        rng: np.random.Generator,
    ) -> Payload:
        projection = {PROJECTION: self._projection(state, widths)}
        return self.sliced(state, widths).with_extras(projection, PROJECTION)

    def serve(self, state: SharedState, widths: Widths) -> Payload:
        payload = self.sliced(state, widths)
        if (sums := state.extras.get(CLASS_SUMS)) is not None:
            projection = self._projection(state, widths)
            weight = class_weights(sums[:, : projection.shape[1]], projection)
            is_taught = weight.any(axis=1)
            head = (weight, np.where(is_taught, 0, -UNTAUGHT_HANDICAP).astype(np.float32))
            payload.arrays.update(zip(head_tensors(self.spec.blueprint), head, strict=True))
            if not is_taught.all():
                # With it, a device that has such a class can add that for itself.
                return payload.with_extras({PROJECTION: projection}, PROJECTION)
        return payload

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        """A class that does not stand out of its noise is emptied, or noise would win answers."""
        sums = np.zeros(noisy_forms(self.spec)[CLASS_SUMS].shape)
        releases = np.zeros(len(sums))
        for update in updates:
            sums += update.weight * (own := update.payload.arrays[CLASS_SUMS]) / GRID
            # One from before a class was added has no noise in it either.
            share = update.payload.arrays[NOISE].clip(0) / NOISE_PARTS * own.any(axis=1)
            releases += update.weight**2 * share
        if not sums.any():
            return SharedState(state.weights, {})
        sums[~self._stands_out(sums, releases)] = 0
        extras = {CLASS_SUMS: sums, NOISE: releases.max(keepdims=True)}
        return SharedState(state.weights, {n: one.astype(np.float32) for n, one in extras.items()})

    def _stands_out(self, sums: Matrix, releases: Matrix) -> NDArray[np.bool_]:
        privacy, count = self.spec.privacy, self.spec.privacy.directions
        scaled = sums / (deviation_for(privacy.epsilon or 1) * np.sqrt(releases[:, None])).clip(
            1e-9
        )
        if privacy.count_share:
            return np.asarray(scaled[:, count] > _SURE_DEVIATIONS)
        # A chi-square's cube root is nearly normal (Wilson and Hilferty, 1931).
        root, variance = np.cbrt(np.square(scaled).mean(axis=1)), 2 / (9 * count)
        return np.asarray(root > 1 - variance + _SURE_DEVIATIONS * variance**0.5)

    def caution(self, state: SharedState) -> str | None:
        epsilon, directions = self.spec.privacy.epsilon, self.spec.privacy.directions
        if not (epsilon and CLASS_SUMS in state.extras):
            return None
        releases = state.extras[NOISE].item()
        noise = directions * releases * deviation_for(epsilon) ** 2
        squares = np.square(state.extras[CLASS_SUMS][:, :directions]).sum(axis=1)
        cautions, taught = [], squares[squares > 0]
        if not len(taught) or np.median(taught) - noise < ENOUGH_SIGNAL**2 * noise:
            needed = photos_needed(epsilon, directions, releases)
            cautions.append(
                f"the fleet has too few photos for epsilon {epsilon:g}, so noise costs much "
                f"accuracy: it needs about {needed:,} of each class"
            )
        if untaught := [self.spec.classes[at] for at in np.flatnonzero(squares == 0)]:
            cautions.append(
                f"the model never answers {some_of(untaught)}: no photos show through the noise. "
                "A device that has not sent yet can teach more"
            )
        return "; ".join(cautions) or None

    def carried_extras(self, extras: Arrays, rows: ClassRows) -> Arrays:
        return extras and extras | {CLASS_SUMS: rows.with_zeros(extras[CLASS_SUMS])}

    def rounds_trained(
        self, state: SharedState, before: Sequence[int], rungs: Iterable[int]
    ) -> list[int]:
        """Every size is served from the same sums."""
        return [(max(before) + 1) * (CLASS_SUMS in state.extras)] * len(before)

    def _projection(self, state: SharedState, widths: Widths) -> Array:
        rung = self.spec.rung_around(widths)
        fitted = state.repairs.get(projection_name(rung))
        return blind_projection(self.spec, rung) if fitted is None else fitted
