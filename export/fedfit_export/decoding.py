"""Read, orient, convert and scale an image with Pillow."""

import io
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from fedfit_core.errors import DataError
from fedfit_export.images import ImageLike, ImageShape, Pixels

MAX_PIXELS = 80_000_000

# Left to itself Pillow also tries decoders that run other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")


def decode(image: ImageLike, shape: ImageShape) -> Pixels:
    if isinstance(image, np.ndarray):
        return _fit(_from_array(image), shape)
    if not isinstance(image, str | os.PathLike | bytes | Image.Image):
        kind = type(image).__name__
        raise DataError(f"an image is a path, bytes, a PIL image or a NumPy array, not a {kind}")
    name = "the image" if isinstance(image, bytes | Image.Image) else os.fspath(image)
    try:
        if isinstance(image, Image.Image):
            return _fit(ImageOps.exif_transpose(image), shape)
        with io.BytesIO(image) if isinstance(image, bytes) else Path(image).open("rb") as file:
            return _decode_file(file, shape)
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders fail with many unrelated types.
        raise DataError(
            f"cannot read {name}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _decode_file(file: IO[bytes], shape: ImageShape) -> Pixels:
    start = file.read(12)
    file.seek(0)
    if not start:
        raise DataError("the file is empty")
    try:
        opened = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        if start[4:] in _HEIF_BRANDS:
            raise DataError("HEIC is not supported; save it as JPEG") from None
        raise DataError(f"it is none of {', '.join(_FORMATS)}") from None
    with opened:
        if opened.width * opened.height > MAX_PIXELS:
            raise DataError(f"it has more than {MAX_PIXELS:,} pixels")
        # JPEG decodes far faster at a fraction of its size. Keep enough to filter from.
        side = 4 * max(shape[:2])
        opened.draft(None, (side, side))
        ImageOps.exif_transpose(opened, in_place=True)
        return _fit(opened, shape)


def _fit(image: Image.Image, shape: ImageShape) -> Pixels:
    height, width, channels = shape
    if image.mode.startswith("I"):
        # Converting 16-bit grey would clip it at 255, not scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(_as_bytes(np.asarray(image)))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))):
        raise DataError(f"an image array is H x W, or H x W x 1, 3 or 4; got {array.shape}")
    return Image.fromarray(_as_bytes(array))


def _as_bytes(array: NDArray[Any]) -> Pixels:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "iuf" and array.min() >= 0:
        if array.dtype.kind == "f" and array.max() <= 1:
            array = array.astype(np.float32) * 255
        if array.max() <= 255:
            return np.asarray(np.rint(array), np.uint8)
    raise DataError(f"pixels are 0..255, or floats in 0..1; these {array.dtype} values are neither")


def encode_png(pixels: Pixels) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(encoded, "PNG")
    return encoded.getvalue()
