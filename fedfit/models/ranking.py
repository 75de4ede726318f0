"""Put a pre-trained model's channels in order of use, and work out any size's repair."""

from collections.abc import Sequence

import numpy as np

from edge_sdk.personal.pruning import Matrix, outgoing_gains, rank_channels, second_moments
from fedfit_core.creation import Start
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.repairs import repair_name
from fedfit_core.model.slicing import slice_model
from fedfit_core.model.tensors import Array, Widths
from fedfit_core.model.topology import Reader, readers_of
from fedfit_export.graph import Batches


class RankedModel:
    """Its full size computes exactly what the given model does: only the order changes."""

    def __init__(self, model: Model, samples: Batches, threads: int) -> None:
        folded = fold(model)
        readers = readers_of(folded.blueprint)
        moments = dict(zip(readers, second_moments(folded, readers, samples, threads), strict=True))
        gains = {one: _relative(outgoing_gains(folded, one), moments[one]) for one in readers}
        order = {}
        for group, width in model.layout.widths.items():
            own = [reader for reader in readers if reader.group == group]
            order[group] = rank_channels([moments[r] for r in own], [gains[r] for r in own], width)
        self.model = slice_model(model, order)
        self._moments = {r: moments[r][np.ix_(order[r.group], order[r.group])] for r in readers}
        self._gains = {reader: gains[reader][order[reader.group]] for reader in readers}
        self._stand_ins: dict[Reader, Array] = {}

    def repair(self, widths: Widths) -> Array:
        return np.concatenate(
            [np.empty(0), *(self._matrix(one, widths[one.group]).ravel() for one in self._moments)],
            dtype=np.float32,
        )

    def unexplained(self, group: str) -> Matrix:
        """For each width from 0 up, how much of what the group's readers need is then missing."""
        added = sum(
            self._gains[reader] @ np.square(np.linalg.cholesky(moment))
            for reader, moment in self._moments.items()
            if reader.group == group
        )
        return np.append(np.cumsum(np.flip(added))[::-1], 0)

    def start(self, ladder: Sequence[Widths]) -> Start:
        repairs = {repair_name(rung): self.repair(own) for rung, own in enumerate(ladder) if rung}
        return Start(self.model.weights, repairs)

    def _matrix(self, reader: Reader, kept: int) -> Array:
        """A search asks for the same width again and again, so the last answer is kept."""
        if len(self._stand_ins.get(reader, ())) != kept:
            moment = self._moments[reader]
            self._stand_ins[reader] = (
                np.linalg.solve(moment[:kept, :kept], moment[:kept, kept:]).astype(np.float32)
                if kept < reader.width
                else np.empty((kept, 0), np.float32)
            )
        return self._stand_ins[reader]


def _relative(gains: Matrix, moment: Matrix) -> Matrix:
    """Each reader of a group gets an equal say. A new head, all zeros, needs all alike."""
    gains = gains if gains.any() else np.ones_like(gains)
    return gains / float(moment.diagonal() @ gains)
