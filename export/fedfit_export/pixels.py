"""What counts as an image, and as a model's input."""

import os
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image


MAX_PIXELS = 80_000_000

Pixels = NDArray[np.uint8]
ImageShape = tuple[int, int, int]
ImageLike = Union[str, os.PathLike[str], bytes, "Image.Image", NDArray[Any]]


def as_array(values: Any) -> NDArray[Any]:
    """A torch tensor too, told without importing torch. NumPy lacks some of its float types."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)
