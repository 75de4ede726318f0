"""Prune on local images, and refit the next layers so that kept channels stand in for cut ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedfit_core.blueprint import Conv, Linear
from fedfit_core.layout import Widths, axis_length
from fedfit_core.model import Model
from fedfit_core.slicing import slice_model
from fedfit_export.taps import Images, read_taps

Matrix = NDArray[np.float64]

# As a share of the mean channel's energy. It keeps the fit sane on very few images.
_RIDGE = 1e-3


@dataclass(frozen=True)
class _Reader:
    """Where a layer that mixes channels reads a group.

    Adds, depthwise convolutions and norms pass a group along, so a residual group has one
    reader for each block on it. They choose the channels together, and each is refitted alone.
    """

    layer: str
    source: str
    columns: slice
    width: int

    def by_channel(self, array: NDArray[Any]) -> NDArray[Any]:
        """This group's part of a weight or an input, as rows x channels x everything else."""
        return array[:, self.columns].reshape(len(array), self.width, -1)


def prune_with_repair(folded: Model, widths: Widths, images: Images, threads: int) -> Model:
    """Front to back, so that each cut sees what the earlier ones really left."""
    model = folded
    for group, width in widths.items():
        if width < model.layout.widths[group]:
            model = _cut_group(model, group, width, images, threads)
    return model


def choose_channels(moments: Sequence[Matrix], gains: Sequence[Matrix], count: int) -> list[int]:
    """Greedily keep the channel that explains most of what the kept ones do not yet.

    For each reader, `moments` holds its input's second moments, and `gains` the squared norm of
    each channel's outgoing weights.
    """
    residuals = [moment.copy() for moment in moments]
    kept: list[int] = []
    for _ in range(count):
        scores = np.zeros(len(gains[0]))
        for residual, gain in zip(residuals, gains, strict=True):
            scores += np.square(residual) @ gain / np.maximum(residual.diagonal(), 1e-30)
        scores[kept] = -np.inf
        kept.append(best := int(scores.argmax()))
        for residual in residuals:
            residual -= np.outer(residual[best], residual[best] / residual[best, best])
    return sorted(kept)


def _cut_group(model: Model, group: str, width: int, images: Images, threads: int) -> Model:
    readers = list(_readers(model, group))
    moments = _second_moments(model, readers, images, threads)
    weights = dict(model.weights)
    outgoing = [reader.by_channel(weights[f"{reader.layer}.weight"]) for reader in readers]
    gains = [np.square(part).sum(axis=(0, 2), dtype=np.float64) for part in outgoing]
    kept = choose_channels(moments, gains, width)
    for reader, moment, part in zip(readers, moments, outgoing, strict=True):
        # Row k says how much of each channel the kept channel k stands for.
        stands_for = np.zeros_like(moment, np.float32)
        stands_for[kept] = np.linalg.solve(moment[np.ix_(kept, kept)], moment[kept])
        weight = weights[f"{reader.layer}.weight"] = weights[f"{reader.layer}.weight"].copy()
        weight[:, reader.columns] = (stands_for @ part).reshape(weight[:, reader.columns].shape)
    return slice_model(Model(model.blueprint, weights), {**model.layout.widths, group: kept})


def _readers(model: Model, group: str) -> Iterator[_Reader]:
    layout = model.layout
    for node in model.blueprint.nodes:
        if isinstance(node, Linear) or (isinstance(node, Conv) and node.groups == 1):
            start = 0
            for segment in layout.channels[node.inputs[0]]:
                end = start + axis_length((segment,), layout.widths)
                if segment.group == group:
                    yield _Reader(
                        node.name, node.inputs[0], slice(start, end), layout.widths[group]
                    )
                start = end


def _second_moments(
    model: Model, readers: Sequence[_Reader], images: Images, threads: int
) -> list[Matrix]:
    sources = list(dict.fromkeys(reader.source for reader in readers))
    moments = [np.zeros((reader.width, reader.width)) for reader in readers]
    for values in read_taps(model, sources, images, threads):
        for reader, moment in zip(readers, moments, strict=True):
            channels = reader.by_channel(values[sources.index(reader.source)])
            samples = channels.transpose(1, 0, 2).reshape(reader.width, -1)
            moment += samples @ samples.T
    return [
        moment + (_RIDGE * moment.diagonal().mean() + 1e-12) * np.eye(len(moment))
        for moment in moments
    ]
