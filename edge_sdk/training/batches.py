"""Shuffled, augmented training batches."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from edge_sdk.data.examples import Examples, Indices
from fedfit_core.methods import TrainingSettings
from fedfit_export.images import Pixels


def training_batches(
    examples: Examples, settings: TrainingSettings, rng: np.random.Generator
) -> Iterator[tuple[Pixels, Indices]]:
    """Endless, and all of one size, so that steps cost the same and kernels are built once."""
    # Batch norm cannot train on a single image.
    size = max(2, min(settings.batch_size, len(examples)))
    order = np.empty(0, np.int64)
    while True:
        while len(order) < size:
            order = np.concatenate([order, rng.permutation(len(examples))])
        batch, order = examples[order[:size]], order[size:]
        yield _augment(batch.pixels(), settings, rng), batch.labels


def _augment(pixels: Pixels, settings: TrainingSettings, rng: np.random.Generator) -> Pixels:
    count, height, width, channels = pixels.shape
    if shift := round(settings.shift * min(height, width)):
        padded = np.pad(pixels, ((0, 0), (shift, shift), (shift, shift), (0, 0)), mode="edge")
        windows = sliding_window_view(padded, (1, height, width, channels))
        top, left = rng.integers(0, 2 * shift + 1, (2, count))
        pixels = np.ascontiguousarray(windows[np.arange(count), top, left, 0, 0])
    if settings.flips:
        mirrored = rng.random(count) < 0.5
        pixels[mirrored] = pixels[mirrored, :, ::-1]
    return pixels
