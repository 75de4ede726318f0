"""Read, orient, convert and scale an image with Pillow."""

import io
import math
import os
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from fedfit_core.support.errors import DataError
from fedfit_core.support.extras import has_extra, install_command
from fedfit_export.pixels import MAX_PIXELS, ImageLike, ImageShape, Pixels, as_array

# Left to itself Pillow also tries decoders that run other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_AVIF_BRANDS = (b"ftypavif", b"ftypavis")
_CHANNEL_COUNTS = (1, 3, 4)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. Pillow's own helper would turn the image before it is made small."""

# Shrinking by whole factors stops at this many times the target, which is enough to filter from.
_OVERSAMPLING = 4

# Resizing in floats overshoots a little.
_FLOAT_SLACK = 1e-3


def decode(image: ImageLike, shape: ImageShape) -> Pixels:
    if isinstance(image, np.ndarray) or hasattr(image, "detach"):
        return _fit(_from_array(as_array(image)), shape)
    if not isinstance(image, str | os.PathLike | bytes | Image.Image):
        kind = type(image).__name__
        raise DataError(f"an image is a path, bytes, a PIL image or an array, not a {kind}")
    name = "the image" if isinstance(image, bytes | Image.Image) else os.fspath(image)
    try:
        if isinstance(image, Image.Image):
            return _fit(image, shape)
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
    formats: tuple[str, ...] = _FORMATS
    if start[4:] in _HEIF_BRANDS:
        formats = (_heif_format(),)
    elif start[4:] in _AVIF_BRANDS and "AVIF" in Image.registered_extensions().values():
        formats = ("AVIF",)
    try:
        opened = Image.open(file, formats=formats)
    except UnidentifiedImageError:
        raise DataError(f"it is damaged, or none of {', '.join(formats)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _too_large() from None
    with opened:
        _require_within_limit(opened.size)
        # JPEG decodes far faster, and in less memory, at a fraction of its size.
        side = _OVERSAMPLING * max(shape[:2])
        opened.draft(None, (side, side))
        return _fit(opened, shape)


@cache
def _heif_format() -> str:
    if not has_extra("heic"):
        raise DataError(f"HEIC needs the pillow-heif plugin: {install_command('heic')}")
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)
    return "HEIF"


def _too_large() -> DataError:
    return DataError(f"it has more than {MAX_PIXELS:,} pixels")


def _require_within_limit(sides: tuple[int, ...]) -> None:
    if math.prod(sides) > MAX_PIXELS:
        raise _too_large()


def _fit(image: Image.Image, shape: ImageShape) -> Pixels:
    height, width, channels = shape
    _require_within_limit(image.size)
    image.load()
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = _shrunk(image, max(1, min(image.size) // (_OVERSAMPLING * max(height, width))))
    if turn is not None:
        image = image.transpose(turn)
    if channels == 1:
        image = image.convert("L")
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def _shrunk(image: Image.Image, factor: int) -> Image.Image:
    """In 8-bit grey or colour. Strip by strip, as each conversion of the whole would copy it."""
    if factor == 1 or (image.mode in ("RGB", "L") and not image.has_transparency_data):
        return _plain(image).reduce(factor) if factor > 1 else _plain(image)
    if image.mode in ("I", "F"):  # Its scale has to be decided for the whole image.
        return _plain(image).reduce(factor)
    small = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    rows = 16 * factor
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        small.paste(_plain(strip).reduce(factor), (0, top // factor))
    return small


def _plain(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and np.asarray(image).max() > 255):
        # Converting 16-bit grey would clip it at 255, not scale it.
        return Image.fromarray((np.asarray(image).clip(0, 65_535) >> 8).astype(np.uint8))
    if image.mode == "F":
        return Image.fromarray(_as_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[0] in _CHANNEL_COUNTS:
        if array.shape[2] in _CHANNEL_COUNTS:
            raise DataError(f"an array of {array.shape} could have its channels first or last")
        array = array.transpose(1, 2, 0)
    _require_within_limit(array.shape[:2])
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4)))):
        raise DataError(f"an image array is H x W, or H x W x 1, 3 or 4; got {array.shape}")
    return Image.fromarray(_as_bytes(array))


def _as_bytes(array: NDArray[Any]) -> Pixels:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "iuf" and array.min() >= -_FLOAT_SLACK:
        if array.dtype.kind == "f" and array.max() <= 1 + _FLOAT_SLACK:
            return np.asarray(np.rint(array.astype(np.float32) * 255).clip(0, 255), np.uint8)
        if array.dtype.kind == "f" and array.max() < 8 and (array % 1).any():
            raise DataError("these floats are too large for 0..1 and too small for 0..255")
        if array.max() <= 255:
            return np.asarray(np.rint(array).clip(0), np.uint8)
    raise DataError(
        f"pixels are 0..255, or floats in 0..1; these {array.dtype} values are neither. "
        "Leave normalising to the model"
    )


def encode_png(pixels: Pixels) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).save(encoded, "PNG")
    return encoded.getvalue()
