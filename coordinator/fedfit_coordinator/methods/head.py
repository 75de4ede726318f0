"""Server half of `head`: the backbone never changes, and each rung's head is solved afresh."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedfit_coordinator.methods import ServerHalf, SharedState, Update
from fedfit_core.formats.wire import Payload
from fedfit_core.methods.batches import by_rung
from fedfit_core.methods.directions import (
    CLASS_SUMS,
    NOISE,
    NOISE_PARTS,
    PROJECTION,
    blind_projection,
    noisy_forms,
    projection_name,
)
from fedfit_core.methods.head import HeadSettings
from fedfit_core.methods.statistics import FIT, UNTAUGHT_HANDICAP, HeadStatistics, SolvedHead
from fedfit_core.model.class_rows import ClassRows, head_tensors
from fedfit_core.model.slicing import Selection
from fedfit_core.model.tensors import Array, Arrays, Widths, rung_tensor
from fedfit_core.privacy.noise import ENOUGH_SIGNAL, GRID, deviation_for, photos_needed

_PARTS = ("weight", "bias", *HeadStatistics._fields)

# The logit of an image of usual length that points exactly along its class.
_FULL_LOGIT = 12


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
            # A CNN has no part in the teacher's directions.
            sums = sums * (projection := self._projection(state, widths)).any(axis=0)
            lengths = np.linalg.norm(sums, axis=1, keepdims=True)
            weight = _FULL_LOGIT * sums / lengths.clip(1e-9) @ projection.T
            bias = np.where(lengths[:, 0] > 0, 0, -UNTAUGHT_HANDICAP)
            head = (weight.astype(np.float32), bias.astype(np.float32))
            payload.arrays.update(zip(head_tensors(self.spec.blueprint), head, strict=True))
        return payload

    def aggregate(self, state: SharedState, updates: Iterable[Update]) -> SharedState:
        sums, noise = np.zeros(noisy_forms(self.spec)[CLASS_SUMS].shape), np.zeros(1)
        for update in updates:
            sums += update.weight * update.payload.arrays[CLASS_SUMS] / GRID
            noise += update.weight**2 * update.payload.arrays[NOISE].clip(0) / NOISE_PARTS
        extras = {CLASS_SUMS: sums.astype(np.float32), NOISE: noise.astype(np.float32)}
        return SharedState(state.weights, extras if sums.any() else {})

    def caution(self, state: SharedState) -> str | None:
        epsilon, directions = self.spec.privacy.epsilon, self.spec.privacy.directions
        if not (epsilon and CLASS_SUMS in state.extras):
            return None
        releases = state.extras[NOISE].item()
        noise = directions * releases * deviation_for(epsilon) ** 2
        squares = np.square(state.extras[CLASS_SUMS]).sum(axis=1)
        if np.median(squares) - noise >= ENOUGH_SIGNAL**2 * noise:
            return None
        return (
            f"the fleet has too few photos for epsilon {epsilon:g}, so noise costs much accuracy: "
            f"it needs about {photos_needed(epsilon, directions, releases):,} of each class"
        )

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
