"""Fit a model's backbone to local images: prune it with a repair, or collect its statistics."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.examples import Examples
from fedfit_core.model.blueprint import Model
from fedfit_core.model.folding import fold
from fedfit_core.model.slicing import slice_model
from fedfit_core.model.tensors import Widths
from fedfit_core.model.topology import Reader, readers_of
from fedfit_export.graph import Batches, read_intermediates

Matrix = NDArray[np.float64]

# As a share of the mean channel's energy. It keeps the fit sane on very few images.
_RIDGE = 1e-3

# Fewer samples at a time would spend longer on adding the product than on computing it.
_SAMPLES_A_PRODUCT = 128


def prune_with_repair(folded: Model, widths: Widths, images: Batches, threads: int) -> Model:
    """Front to back, so that each cut sees what the earlier ones really left."""
    model = folded
    for group, width in widths.items():
        if width < model.layout.widths[group]:
            model = _cut_group(model, group, width, images, threads)
    return model


def rank_channels(moments: Sequence[Matrix], gains: Sequence[Matrix], count: int) -> list[int]:
    """Greedily take the channel that explains most of what those before it do not yet.

    For each reader, `moments` holds its input's second moments, and `gains` the squared norm of
    each channel's outgoing weights. The readers of a group choose together.
    """
    residuals = [_Residual(*pair, count) for pair in zip(moments, gains, strict=True)]
    ranked: list[int] = []
    for _ in range(count):
        scores = sum((one.scores() for one in residuals), np.zeros(len(gains[0])))
        scores[ranked] = -np.inf
        ranked.append(int(scores.argmax()))
        for residual in residuals:
            residual.remove(ranked[-1])
    return ranked


class _Residual:
    """R = C - U'U, what is left of the moments C. Never forming R saves most of the time."""

    def __init__(self, moment: Matrix, gain: Matrix, most: int) -> None:
        self._moment, self._gain = moment, gain
        self._factors, self._count = np.empty((most, len(gain))), 0
        self._diagonal = moment.diagonal().copy()
        self._explained = np.einsum("jc,jc,c->j", moment, moment, gain)

    def scores(self) -> Matrix:
        """For each channel j, the sum over c of g_c R_jc^2 / R_jj."""
        return np.asarray(self._explained / np.maximum(self._diagonal, 1e-30))

    def remove(self, channel: int) -> None:
        earlier = self._factors[: self._count]
        row = self._moment[channel] - earlier[:, channel] @ earlier
        factor = self._factors[self._count] = row / np.sqrt(max(row[channel], 1e-30))
        weighted = self._gain * factor
        overlap = self._moment @ weighted - (earlier @ weighted) @ earlier
        self._explained += factor * (factor * (factor @ weighted) - 2 * overlap)
        self._diagonal -= np.square(factor)
        self._count += 1


def outgoing_gains(model: Model, reader: Reader) -> Matrix:
    outgoing = reader.by_channel(model.weights[f"{reader.layer}.weight"])
    return np.asarray(np.square(outgoing).sum(axis=(0, 2), dtype=np.float64))


def second_moments(
    folded: Model, readers: Sequence[Reader], images: Batches, threads: int
) -> list[Matrix]:
    sources = list(dict.fromkeys(reader.source for reader in readers))
    moments = [np.zeros((reader.width, reader.width)) for reader in readers]
    waiting = [np.empty((reader.width, 0), np.float32) for reader in readers]
    for values in read_intermediates(folded, sources, images, threads):
        for index, reader in enumerate(readers):
            channels = reader.by_channel(values[sources.index(reader.source)])
            samples = np.hstack([waiting[index], *channels])
            if samples.shape[1] >= _SAMPLES_A_PRODUCT:
                moments[index] += samples @ samples.T
                samples = np.empty((reader.width, 0), np.float32)
            waiting[index] = samples
    for moment, samples in zip(moments, waiting, strict=True):
        moment += samples @ samples.T
        moment[np.diag_indices_from(moment)] += _RIDGE * moment.diagonal().mean() + 1e-12
    return moments


def _cut_group(model: Model, group: str, width: int, images: Batches, threads: int) -> Model:
    readers = [reader for reader in readers_of(model.blueprint) if reader.group == group]
    moments = second_moments(model, readers, images, threads)
    kept = sorted(rank_channels(moments, [outgoing_gains(model, one) for one in readers], width))
    weights = dict(model.weights)
    for reader, moment in zip(readers, moments, strict=True):
        # Row k says how much of each channel the kept channel k stands for.
        stands_for = np.zeros_like(moment, np.float32)
        stands_for[kept] = np.linalg.solve(moment[np.ix_(kept, kept)], moment[kept])
        weight = weights[f"{reader.layer}.weight"] = weights[f"{reader.layer}.weight"].copy()
        reader.write(weight, stands_for @ reader.by_channel(weight))
    return slice_model(Model(model.blueprint, weights), {**model.layout.widths, group: kept})


def with_local_statistics(model: Model, images: Examples, threads: int) -> Model:
    """Front to back, as each norm's input depends on the norms before it."""
    weights = dict(model.weights)
    for norm in model.blueprint.norms:
        zeros = np.zeros_like(weights[f"{norm.name}.mean"])
        # Folding may merge the norm into its input, which a norm that does nothing leaves as it is.
        idle = {
            "gain": zeros + 1,
            "bias": zeros,
            "mean": zeros,
            "variance": zeros + (1 - norm.epsilon),
        }
        probe = weights | {f"{norm.name}.{role}": values for role, values in idle.items()}
        folded = fold(Model(model.blueprint, probe))
        output = norm.name if norm.name in folded.layout.shapes else norm.inputs[0]
        count, sums, squares = 0, np.zeros(len(zeros)), np.zeros(len(zeros))
        for (values,) in read_intermediates(folded, [output], images, threads):
            by_channel = values.swapaxes(0, 1).reshape(len(zeros), -1).astype(np.float64)
            count += by_channel.shape[1]
            sums += by_channel.sum(axis=1)
            squares += np.square(by_channel).sum(axis=1)
        mean = sums / count
        weights[f"{norm.name}.mean"] = mean.astype(np.float32)
        weights[f"{norm.name}.variance"] = (squares / count - mean**2).clip(0).astype(np.float32)
    return Model(model.blueprint, weights)
