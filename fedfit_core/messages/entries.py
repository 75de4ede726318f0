"""The JSON with which a device learns what has become of its entries.

An entry is the samples that one device has put into one masked sum. They may enter no other, as
the difference of two sums could show them.
"""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from fedfit_core.messages.batches import Family
from fedfit_core.support.records import OpenRecord

MOST_KEYS = 500
EntryKey = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]


class Fate(StrEnum):
    OPEN = "open"
    """Its group has yet to form, or to finish."""
    VOID = "void"
    """No sum with it was ever opened, nor can be. Its samples are free again."""
    COUNTS = "counts"
    LOST = "lost"
    """A sum with it may have been opened, and the model lacks that sum."""


class SealedEntry(OpenRecord):
    key: EntryKey
    sealed: str = Field(
        pattern=r"^[\w=-]*$", description="Its samples' tags, which only its device can read"
    )


class EntrySync(OpenRecord):
    family: Family
    spent: tuple[EntryKey, ...] = Field(
        max_length=MOST_KEYS, description="The latest whose masked numbers it has sent"
    )
    relabelled: dict[EntryKey, bool] = Field(
        default={}, max_length=MOST_KEYS, description="Whether a sample of each has changed class"
    )


class EntryList(OpenRecord):
    fates: dict[EntryKey, Fate]
    unnamed: tuple[SealedEntry, ...] = Field(
        description="Its family's others, as of a copy or from before its folder was restored"
    )
