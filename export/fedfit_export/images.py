"""The one way from an image to a model's input, for training, calibration and prediction."""

import os
from typing import TYPE_CHECKING, Any, Union

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image

Pixels = NDArray[np.uint8]
ImageShape = tuple[int, int, int]
ImageLike = Union[str, os.PathLike[str], bytes, "Image.Image", NDArray[Any]]


def decode_image(image: ImageLike, shape: ImageShape) -> Pixels:
    """Return upright uint8 pixels of `shape` (H, W, C): cropped to the centre, then scaled."""
    if isinstance(image, np.ndarray) and image.shape == shape and image.dtype == np.uint8:
        return image
    # Late, so that a process which meets only ready arrays does not hold Pillow in memory.
    from fedfit_export.decoding import decode

    return decode(image, shape)
