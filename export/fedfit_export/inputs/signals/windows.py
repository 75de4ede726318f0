"""Cut a signal that arrives in blocks into windows, without holding more than one."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Series = NDArray[np.float32]
"""Time x channels."""


class Windows:
    def __init__(self, length: int, hop: int) -> None:
        self._length, self._hop = length, min(max(1, hop), length)
        self._held: Series | None = None
        self.end = 0
        """How many samples lie before the end of the latest window."""
        self._taken = 0

    def push(self, block: Series) -> Iterator[Series]:
        """Each is 1 x time x channels, as a model takes it."""
        self._held = block if self._held is None else np.concatenate([self._held, block])
        while len(self._held) >= self._length:
            window, self._held = self._held[None, : self._length], self._held[self._hop :]
            self.end, self._taken = self._taken + self._length, self._taken + self._hop
            yield window

    def start_again(self) -> None:
        """After a gap, which no window may bridge."""
        self._taken += 0 if self._held is None else len(self._held)
        self._held = None
