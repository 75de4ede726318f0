"""What counts as an image, and as a model's input."""

import os
from tokenize import TokenError
from typing import IO, TYPE_CHECKING, Any, Literal, Union

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image


MAX_PIXELS = 80_000_000
MAX_STREAM_BYTES = 512 * 2**20

NPY_ERRORS = (ValueError, EOFError, OverflowError, MemoryError, SyntaxError, TokenError)
"""NumPy raises these for a damaged file."""

Pixels = NDArray[Any]
"""Rows x columns x channels: uint8 for a picture, and one row of float32 for a signal."""
ImageShape = tuple[int, int, int]
ImageLike = Union[
    str, os.PathLike[str], bytes, IO[bytes], "Image.Image", NDArray[Any], tuple[Any, Any]
]
"""The pair is a signal's samples with their rate."""
ChannelOrder = Literal["rgb", "bgr"]


def is_tensor(value: object) -> bool:
    """Told without importing torch. An open file has a `detach` too, which destroys it."""
    return hasattr(value, "is_floating_point")


def as_array(values: Any) -> NDArray[Any]:
    """A torch tensor too. NumPy lacks some of its float types."""
    if is_tensor(values):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)
