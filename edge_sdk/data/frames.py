"""Frames are pictures without a label. A camera gives no end of them, so they are kept small."""

import zlib

from edge_sdk.data.examples import MOST_FRAMES, UNLABELLED
from edge_sdk.data.location import Remarks
from edge_sdk.data.sources import Source


def thinned(sources: list[Source], remarks: Remarks) -> list[Source]:
    """By their names, so that the choice is even, and stays as it is while a folder grows."""
    frames = kept = [one for one in sources if one.label == UNLABELLED]
    one_in = 1
    while len(kept) > MOST_FRAMES:
        one_in *= 2
        kept = [one for one in kept if zlib.crc32(ascii(one.path).encode()) % one_in == 0]
    if one_in == 1:
        return sources
    remarks.warnings.append(
        f"a device uses at most {MOST_FRAMES:,} files without a label, so it takes one in {one_in}"
    )
    left_out = set(frames).difference(kept)
    return [one for one in sources if one not in left_out]
