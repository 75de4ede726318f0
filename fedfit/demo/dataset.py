"""Share the bundled images out among the demo's devices."""

from importlib.resources import files
from typing import NamedTuple

import numpy as np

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
_TRAINING_IMAGES = 400
_TEST_IMAGES = 400


class Share(NamedTuple):
    training: Examples
    test: Examples


def share_out(devices: int, seed: int) -> list[Share]:
    """Each device gets a label mix from Dirichlet(0.3). No image is dealt twice."""
    with (files(__package__) / "data/fashion-mnist.npz").open("rb") as file, np.load(file) as data:
        everything = Examples.of(data["x"][..., None], data["y"].astype(np.int64))
    rng = np.random.default_rng(seed)
    piles = [
        list(rng.permutation(np.flatnonzero(everything.labels == label)))
        for label in range(len(CLASSES))
    ]
    shares = []
    for mix in rng.dirichlet(np.full(len(CLASSES), _CONCENTRATION), devices):
        rows = []
        for _ in range(_TRAINING_IMAGES + _TEST_IMAGES):
            # When a class runs out, the others take its share.
            odds = (mix + 1e-9) * [bool(pile) for pile in piles]
            rows.append(piles[rng.choice(len(piles), p=odds / odds.sum())].pop())
        own = everything[rng.permutation(np.array(rows, np.int64))]
        shares.append(Share(own[:_TRAINING_IMAGES], own[_TRAINING_IMAGES:]))
    return shares
