"""Share the bundled images out among the demo's devices."""

from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.data.examples import Examples

CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "boot",
)
IMAGE_SIZE = 28

_CONCENTRATION = 0.3
_TEST_IMAGES_A_CLASS = 200


class Share(NamedTuple):
    mix: NDArray[np.float64]
    """How often the device meets each class."""
    training: Examples


def bundled_images() -> Examples:
    with (files(__package__) / "data/fashion-mnist.npz").open("rb") as file, np.load(file) as data:
        return Examples.of(data["x"][..., None], data["y"].astype(np.int64))


def share_out(counts: Sequence[int], seed: int) -> tuple[list[Share], Examples]:
    """A share for each device, with a label mix from Dirichlet(0.3), and the test images.

    No image is dealt twice.
    """
    everything, rng = bundled_images(), np.random.default_rng(seed)
    piles = [
        list(rng.permutation(np.flatnonzero(everything.labels == label)))
        for label in range(len(CLASSES))
    ]
    test = [pile.pop() for pile in piles for _ in range(_TEST_IMAGES_A_CLASS)]
    mixes = rng.dirichlet(np.full(len(CLASSES), _CONCENTRATION), len(counts))
    rows: list[list[int]] = [[] for _ in counts]
    # In turns, so that no device is left with only what the others did not want.
    for turn in range(max(counts)):
        for count, mix, own in zip(counts, mixes, rows, strict=True):
            if turn < count:
                odds = (mix + 1e-9) * [bool(pile) for pile in piles]
                own.append(piles[rng.choice(len(piles), p=odds / odds.sum())].pop())
    shares = [Share(mix, everything[np.array(own)]) for mix, own in zip(mixes, rows, strict=True)]
    return shares, everything[np.array(test)]
