"""An admin's labelled images on their way to the coordinator: plain safetensors, `x` and `y`."""

import math
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from fedfit_core.support.errors import FormatError

MAX_BYTES = 128 * 2**20

_MOST_IMAGES = 100_000
_MOST_HEADER_BYTES = 2**16
_IMAGE_TYPES = {"uint8": "U8", "float32": "F32"}
_INTEGERS = {"U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


def most_images(image_shape: tuple[int, ...], dtype: str = "uint8") -> int:
    image_bytes = math.prod(image_shape) * np.dtype(dtype).itemsize
    return min(_MOST_IMAGES, (MAX_BYTES - _MOST_HEADER_BYTES) // (image_bytes + 8))


class ValidationSet(NamedTuple):
    images: NDArray[Any]
    labels: NDArray[np.int64]

    def encode(self) -> bytes:
        arrays = {"x": self.images, "y": self.labels}
        return safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})

    @classmethod
    def decode(
        cls, data: bytes, image_shape: tuple[int, ...], classes: int, dtype: str = "uint8"
    ) -> "ValidationSet":
        if int.from_bytes(data[:8], "little") > _MOST_HEADER_BYTES:
            raise FormatError("the validation set is not safetensors with the tensors x and y")
        try:
            stored = dict(safetensors.deserialize(data))  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:
            raise FormatError(f"the validation set is not valid safetensors: {error}") from error
        if stored.keys() != {"x", "y"}:
            raise FormatError("the validation set must have exactly the tensors x and y")
        x, y = stored["x"], stored["y"]
        if x["dtype"] != _IMAGE_TYPES[dtype] or tuple(x["shape"][1:]) != image_shape:
            wanted = " x ".join(map(str, image_shape))
            raise FormatError(
                f"x must be {dtype}, N x {wanted}, and is {x['dtype']} {x['shape'][:5]}"
            )
        if not (most := most_images(image_shape, dtype)) >= x["shape"][0] >= 1:
            raise FormatError(f"a validation set has 1 to {most:,} images of this size")
        if y["dtype"] not in _INTEGERS or y["shape"] != x["shape"][:1]:
            raise FormatError("y must have one integer for each image")
        labels = np.frombuffer(y["data"], _INTEGERS[y["dtype"]]).astype(np.int64)
        if labels.min() < 0 or labels.max() >= classes:
            raise FormatError(f"y must be class indices from 0 to {classes - 1}")
        images = np.frombuffer(x["data"], dtype).reshape(x["shape"])
        if images.dtype.kind == "f" and not np.isfinite(images).all():
            raise FormatError("x holds NaN or infinity")
        return cls(images, labels)
