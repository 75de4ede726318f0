"""Phrases that messages share."""

from collections.abc import Sequence


def amount(count: int, noun: str) -> str:
    """As in "1 image" and "1,200 images", for a noun whose plural adds an s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most:,} more" * (len(names) > most)
    return ", ".join(map(repr, names[:most])) + more
