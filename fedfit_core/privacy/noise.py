"""Gaussian noise on sums that one image moves by at most 1, and what it costs in epsilon."""

import math
import random
from functools import cache

import numpy as np
from numpy.typing import NDArray

DELTA = 1e-5
GRID = 1024
"""Sums and noise are whole multiples of one over this, so no float's last digits can leak."""
LARGEST_SUM = 2**24
"""In steps of the grid. Float32 is exact up to it."""

ENOUGH_SIGNAL = 1.4
"""Below this ratio of a class's sum to its noise, more than a few points of accuracy are lost."""

# How much of its length a photo adds along its class's direction.
_USUAL_AGREEMENT = 0.43


def delta_of(deviation: float, epsilon: float) -> float:
    """Exactly, for Gaussian noise on a sum that moves by 1 (Balle and Wang, 2018)."""
    above, below = (
        math.erfc((epsilon * deviation - sign / (2 * deviation)) / math.sqrt(2)) / 2
        for sign in (1, -1)
    )
    return above - math.exp(min(epsilon, 700)) * below


@cache
def deviation_for(epsilon: float) -> float:
    """The least that is enough."""
    low, high = 1e-4, 1e4
    for _ in range(50):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if delta_of(middle, epsilon) > DELTA else (low, middle)
    return high


def photos_needed(epsilon: float, directions: int, releases: float) -> int:
    """Of each class, over the fleet. `releases` is the variance, in times that of one device."""
    noise = deviation_for(epsilon) * math.sqrt(releases * directions)
    return math.ceil(float(f"{ENOUGH_SIGNAL * noise / _USUAL_AGREEMENT:.2g}"))


def gaussian_steps(deviation: float, shape: tuple[int, ...]) -> NDArray[np.int64]:
    """From the system's secure generator. Added to whole numbers, rounded noise gives the same as
    rounding the noisy sums, which costs no privacy."""
    draw = random.SystemRandom().normalvariate
    steps = [round(draw(0, deviation * GRID)) for _ in range(math.prod(shape))]
    return np.array(steps, np.int64).reshape(shape)


def unit_steps(vectors: NDArray[np.floating], count_share: float = 0) -> NDArray[np.int64]:
    """Each row on the grid, and of length at most 1 whatever it holds.

    With a `count_share`, that much of its squared length is in a last, constant number.
    """
    rows = np.nan_to_num(vectors.astype(np.float64), nan=0, posinf=0, neginf=0)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30)
    rows *= math.sqrt(1 - count_share) / lengths
    if count_share:
        rows = np.pad(rows, ((0, 0), (0, 1)), constant_values=math.sqrt(count_share))
    steps = np.trunc(rows * GRID).astype(np.int64)
    # In whole numbers, so that the bound does not rest on a float's rounding.
    return np.where(np.square(steps).sum(axis=1, keepdims=True) <= GRID**2, steps, 0)
