"""Depthwise convolutions. The runtime has no fused multiply-add, so each tap costs three passes."""

from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_sdk.engines.onnx.tape import NO_ROW, Table, Tape, Value, readers_of


class Transform(NamedTuple):
    """Along one axis, a convolution is `back @ (of_pixels @ pixels * of_taps @ taps)`."""

    of_pixels: NDArray[Any]
    of_taps: NDArray[Any]
    back: NDArray[Any]


@cache
def fourier(
    side: int, count: int, kernel: int, stride: int, dilation: int, padding: int
) -> Transform:
    """From `side` pixels to `count`. A stride splits them into phases, each with its own taps."""
    parts = [(np.zeros(side), np.zeros(kernel), np.zeros(count))]
    shifts, phases = np.divmod(np.arange(kernel) * dilation - padding, stride)
    for phase in np.unique(phases[phases < side]):
        is_read, is_used = np.arange(side) % stride == phase, phases == phase
        # Long enough that no window wraps round onto a pixel.
        first, last = shifts[is_used].min(initial=0), shifts[is_used].max(initial=0)
        length = max(count + last, is_read.sum() - first)
        for frequency in range(length // 2 + 1):
            turn = 2j * np.pi * frequency / length
            x, w = (
                np.exp(-turn * (np.arange(side) // stride)) * is_read,
                np.exp(turn * shifts) * is_used,
            )
            y = np.exp(turn * np.arange(count)) / length
            if 2 * frequency % length:
                # A complex product in three real ones. Its conjugate's doubles it.
                parts.append((x.real + x.imag, w.real, 2 * (y.real - y.imag)))
                parts.append((x.real, w.imag - w.real, -2 * y.imag))
                parts.append((x.imag, w.real + w.imag, -2 * y.real))
            else:
                parts.append((x.real, w.real, y.real))
    of_pixels, of_taps, back = map(np.array, zip(*parts[1:] or parts, strict=True))
    return Transform(of_pixels, of_taps, back.T)


def by_tap(tape: Tape, x: Value, filters: Value, taps: Table, samples: int) -> Value:
    """A tap at a time, so that no copy for each tap is kept. `taps` are rows of `x`."""
    count, raw, channels = len(taps), tape.raw, filters.shape[-1]
    weights = tape.expand(tape.reshape(filters, count, 1, -1), count, samples, channels)
    weights = tape.reshape(weights, count, -1)
    lines = [tape.gather(weights, np.array([tap])) for tap in range(count)]

    def weighted_sum(matrix: Value, tables: Table) -> Value:
        """Rows that have the same taps go together. That skips the padding and a stride's gaps."""
        kinds, sums = np.unique(tables != NO_ROW, axis=1, return_inverse=True)[1].ravel(), []
        for kind in np.unique(kinds):
            own = tables[:, kinds == kind]
            terms = (
                raw("Mul", tape.gather(matrix, table), line)
                for table, line in zip(own, lines, strict=True)
                if table[0] != NO_ROW
            )
            first = next(terms, None) or tape.zeros(own.shape[1], matrix.shape[1])
            sums.append(reduce(lambda total, term: raw("Add", total, term), terms, first))
        whole = raw("Concat", *sums, shape=(len(kinds), matrix.shape[1]), axis=0)
        return tape.gather(whole, np.argsort(kinds, kind="stable").argsort())

    def towards_weights(dy: Value) -> Value:
        padded = tape.with_zero_row(x)
        sums = [tape.sum(raw("Mul", tape.gather(padded, table), dy)) for table in taps]
        return raw("Concat", *sums, shape=weights.shape, axis=0)

    def towards_x(dy: Value) -> Value:
        return weighted_sum(dy, np.array([readers_of(table, x.shape[0])[0] for table in taps]))

    return tape.record(weighted_sum(x, taps), (weights, towards_weights), (x, towards_x))
