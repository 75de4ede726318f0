"""The one way from an image to a model's input, for training, calibration and prediction."""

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


def decode_image(image: ImageLike, shape: ImageShape) -> Pixels:
    """Return upright uint8 pixels of `shape` (H, W, C): cropped to the centre, then scaled."""
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        if image.shape == shape:
            return image
        if (*image.shape, 1) == shape:
            return image[:, :, None]
    # Late, so that a process which meets only ready arrays does not hold Pillow in memory.
    from fedfit_export.decoding import decode

    return decode(image, shape)


def as_array(values: Any) -> NDArray[Any]:
    """A torch tensor too, told without importing torch. NumPy lacks some of its float types."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)
