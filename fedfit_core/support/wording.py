"""Phrases that messages share."""


def amount(count: int, noun: str) -> str:
    """As in "1 image" and "1,200 images", for a noun whose plural adds an s."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
