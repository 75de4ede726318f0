"""The one way from an image to a model's input, for training, calibration and prediction."""

from typing import TYPE_CHECKING

import numpy as np

from fedfit_export.pixels import ImageLike, ImageShape, Pixels

if TYPE_CHECKING:
    pass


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
