"""Bring pixels of 16 bits, or of floats, down to 8 bits without losing the picture."""

import re
import sys
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from fedfit_core.support.errors import DataError
from fedfit_export.inputs.samples import Samples

# Resizing in floats overshoots a little.
_FLOAT_SLACK = 1e-3
_LEVELS, _STRAYS = 2**16, 0.005
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")


def as_bytes(array: NDArray[Any]) -> Samples:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return _from_sixteen_bits(array)
    if array.dtype.kind in "iuf" and array.min() >= -_FLOAT_SLACK:
        if array.dtype.kind == "f" and array.max() <= 1 + _FLOAT_SLACK:
            return np.asarray(np.rint(array.astype(np.float32) * 255).clip(0, 255), np.uint8)
        if array.dtype.kind == "f" and array.max() < 8 and (array % 1).any():
            raise DataError("these floats are too large for 0..1 and too small for 0..255")
        if array.max() <= 255:
            return np.asarray(np.rint(array).clip(0), np.uint8)
    raise DataError(
        f"pixels are 0..255, uint16, or floats in 0..1; these {array.dtype} values are neither. "
        "Leave normalising to the model"
    )


def _from_sixteen_bits(array: NDArray[np.uint16]) -> Samples:
    """Thermal and machine-vision cameras use a small part of the range, so that is stretched."""
    has_alpha = array.shape[2:] == (4,)
    colours = array[:, :, :3] if has_alpha else array
    low, high, levels = int(colours.min()), int(colours.max()), np.arange(_LEVELS)
    # Multiples of 257 are an 8-bit picture that was widened, however dark it is.
    if high > 255 and (colours % 257).any():
        darkest = int(np.quantile(colours, _STRAYS, method="higher"))
        brightest = int(np.quantile(colours, 1 - _STRAYS, method="lower"))
        # A sensor's few dead or hot pixels must not set the scale.
        if 0 < 4 * (brightest - darkest) < high - low:
            low, high = darkest, brightest
        is_narrow = 0 < high - low < _LEVELS // 4
        table = np.rint((levels - low) * 255 / (high - low)) if is_narrow else levels >> 8
    else:
        table = levels >> 8 if high > 255 else levels
    pixels = table.clip(0, 255).astype(np.uint8)[array]
    if has_alpha:
        pixels[:, :, 3] = array[:, :, 3] >> max(0, int(array[:, :, 3].max()).bit_length() - 8)
    return pixels


def with_low_bytes(opened: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image:
    """Pillow reads only the high bytes of 16-bit colour. Told the other order, it reads the low."""
    tiles = []
    for tile in opened.tile:
        mode, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (found := _DEEP_COLOUR.fullmatch(str(mode))):
            return opened
        order = sys.byteorder[0].upper() if found[2] == "N" else found[2]
        swapped = found[1] + ("L" if order == "B" else "B")
        tiles.append(tile._replace(args=(swapped, *others) if others else swapped))
    if not tiles:
        return opened
    values = np.asarray(opened).astype(np.uint16) << 8
    file.seek(0)
    with Image.open(file, formats=(opened.format or "",)) as low:
        low.tile = tiles
        values |= np.asarray(low)
    image = Image.fromarray(as_bytes(values))
    image.getexif().update(opened.getexif())
    return image
