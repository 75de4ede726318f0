"""How one tensor becomes bytes, on the wire and in the coordinator's database."""

import math
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedfit_core.model.tensors import Array, Shape

FLOAT32 = "float32"
MASKED = "masked"
"""A bitmap of the positions that are held, then their float32 values."""
QUANTISED = "quantised"
"""A float32 step for each row, then a zlib stream of the int8 multiples of it."""

EXACT = 32
"""The number of bits that asks for no rounding."""

# Rounding a bell curve to steps of this many deviations over 2**b leaves b bits of entropy.
_BELL_WIDTH = math.sqrt(2 * math.pi * math.e)

# Below these, the steps and the code table cost what rounding saves.
_FEWEST_VALUES, _SHORTEST_ROW = 128, 8

# The least normal float32. `np.finfo` may warn in a process that flushes smaller ones to zero.
_SMALLEST_STEP = np.float32(2.0**-126)


class Packed(NamedTuple):
    encoding: str
    shape: Shape
    data: bytes


def is_rounded(array: Array, bits: float) -> bool:
    """Vectors stay exact: they are few, and their entries have no common scale."""
    return bits < EXACT and array.size >= max(_FEWEST_VALUES, _SHORTEST_ROW * len(array))


def pack_masked(array: Array, mask: NDArray[np.bool_]) -> Packed:
    values = np.asarray(array, "<f4")[mask]
    return Packed(MASKED, array.shape, np.packbits(mask).tobytes() + values.tobytes())


def quantise(array: Array, bits: float) -> Packed:
    """In about `bits` a value, plus 32 a row. A dense tensor takes at least 1.5."""
    rows = array.reshape(len(array), -1)
    spread = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    # Nothing is clipped: a row with an outlier gets a wider step.
    steps = np.maximum(spread * _BELL_WIDTH / 2**bits, largest / 127).astype("<f4")
    steps = np.maximum(steps, _SMALLEST_STEP)
    scaled = rows / steps[:, None]
    codes = np.rint(scaled, out=scaled).astype(np.int8, order="C")
    # Searching for repeats finds nothing in weights. Only long runs of zeros are worth it.
    is_sparse = np.count_nonzero(codes) < codes.size / 5
    deflate = zlib.compressobj(
        memLevel=9, strategy=zlib.Z_RLE if is_sparse else zlib.Z_HUFFMAN_ONLY
    )
    data = steps.tobytes() + deflate.compress(codes.data) + deflate.flush()
    return Packed(QUANTISED, array.shape, data)


def unpack(packed: Packed) -> tuple[Array, NDArray[np.bool_] | None]:
    """The values, and where they are held. Raises `ValueError` if they do not fill the shape."""
    encoding, shape, data = packed
    if encoding == FLOAT32:
        return np.frombuffer(data, "<f4").reshape(shape), None
    if encoding == QUANTISED:
        return _dequantise(shape, data), None
    size = math.prod(shape)
    bitmap = np.frombuffer(data, np.uint8, count=-(-size // 8))
    mask = np.unpackbits(bitmap, count=size).view(bool).reshape(shape)
    values = np.frombuffer(data, "<f4", offset=len(bitmap))
    if len(values) != np.count_nonzero(mask):
        raise ValueError("the bitmap and the values disagree")
    array = np.zeros(shape, np.float32)
    array[mask] = values
    return array, mask


def _dequantise(shape: Shape, data: bytes) -> Array:
    if len(shape) < 2:
        raise ValueError("it has no rows")
    steps, inflate = np.frombuffer(data, "<f4", count=shape[0]), zlib.decompressobj()
    try:
        codes = inflate.decompress(memoryview(data)[steps.nbytes :], math.prod(shape) + 1)
    except zlib.error as error:
        raise ValueError(error) from error
    if not inflate.eof or inflate.unused_data:
        raise ValueError("the stream is cut short or too long")
    array = np.frombuffer(codes, np.int8).reshape(shape).astype(np.float32)
    # The caller checks for what a damaged step makes of them.
    with np.errstate(all="ignore"):
        array *= steps.reshape(-1, *(1,) * (len(shape) - 1))
    return array
