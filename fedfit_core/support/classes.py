"""Class names: when two are the same, and which index a name has."""

import difflib
import re
import unicodedata
from collections.abc import Callable, Sequence

from fedfit_core.support.errors import DataError

Labeller = Callable[[str | int], int]
"""From a class name or index to an index, as a `ClassIndex` does."""


def comparable(name: str) -> str:
    """File systems and people vary case, spaces and Unicode form without meaning a new class."""
    return unicodedata.normalize("NFC", name.strip()).casefold()


class ClassIndex:
    """Looks labels up in the federation's classes, whichever of them a device holds."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self._indices = {comparable(name): index for index, name in enumerate(classes)}

    def __call__(self, label: str | int) -> int:
        """A string is a class name; an integer is already an index."""
        if not isinstance(label, str):
            if 0 <= label < len(self._classes):
                return int(label)
            raise DataError(f"label {label} is outside the classes 0..{len(self._classes) - 1}")
        if (index := self._indices.get(comparable(label))) is not None:
            return index
        # A spreadsheet saves the class 07 as 7 or as 7.0.
        number = _as_number(label)
        equal = [index for name, index in self._indices.items() if _as_number(name) == number]
        if number is not None and len(equal) == 1:
            return equal[0]
        nearest = difflib.get_close_matches(comparable(label), self._indices, n=10, cutoff=0)
        known = ", ".join(repr(self._classes[self._indices[name]]) for name in nearest)
        if others := len(self._classes) - len(nearest):
            known += f" and {others} more"
        raise DataError(f"unknown class {label!r}; the known ones, nearest first: {known}")


def _as_number(text: str) -> str | None:
    """A whole number's digits, without zeros that say nothing."""
    found = re.fullmatch(r"0*([0-9]{1,30}?)(?:[.,]0+)?", text.strip())
    return found[1] if found else None
