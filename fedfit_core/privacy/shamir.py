"""Shamir's secret sharing, a byte at a time in the field of 256 elements."""

import os
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

_AES_POLYNOMIAL = 0x11B


def _products() -> NDArray[np.uint8]:
    table, doubled = np.zeros((256, 256), np.int64), np.arange(256)
    for bit in range(8):
        table ^= np.outer(np.arange(256) >> bit & 1, doubled)
        doubled = doubled << 1 ^ (doubled >> 7) * _AES_POLYNOMIAL
    return table.astype(np.uint8)


_TIMES = _products()
_INVERSES = (_TIMES == 1).argmax(axis=1)


def split(secret: bytes, threshold: int, count: int) -> list[bytes]:
    """A share for each place. Fewer than `threshold` of them say nothing about the secret."""
    terms = np.frombuffer(os.urandom((threshold - 1) * len(secret)) + secret, np.uint8)
    points, shares = np.arange(1, count + 1)[:, None], np.zeros((count, len(secret)), np.uint8)
    for term in terms.reshape(threshold, -1):
        shares = _TIMES[shares, points] ^ term
    return [share.tobytes() for share in shares]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """From shares by their places."""
    terms = []
    for place, share in shares.items():
        weight = 1
        for other in shares.keys() - {place}:
            weight = _TIMES[weight, _TIMES[other + 1, _INVERSES[(other + 1) ^ (place + 1)]]]
        terms.append(_TIMES[weight, np.frombuffer(share, np.uint8)])
    return bytes(np.bitwise_xor.reduce(terms).tobytes())
