"""The JSON with which a device and the coordinator agree on the batches that are kept.

A sample is named by a tag, which only its device can work out from it.
"""

import hashlib
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from fedfit_core.support.records import OpenRecord

LEAST_SAMPLES = 4
"""In a batch, and behind a gradient update. Near-copies count as one."""
MOST_BATCHES = 2048
"""In one update, and in one request."""
MOST_COPIES = 16
"""Of one sample in a batch."""
EARLIER = "earlier"
"""A key starts so if its batch is a whole class of an update that held second moments."""

Tag = Annotated[int, Field(ge=0, lt=2**48)]
Members = tuple[Annotated[tuple[Tag, ...], Field(min_length=1, max_length=MOST_COPIES)], ...]
"""A batch's samples, each with its near-copies."""
BatchKey = Annotated[str, Field(pattern=r"^[a-z0-9-]{1,64}$")]
Family = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
"""Shared by all the devices that come from one state folder, as copies or by restoring it."""


def key_of(members: Members) -> str:
    """The same samples make the same batch, whoever sends it and however often."""
    return hashlib.sha256(repr(sorted(map(sorted, members))).encode()).hexdigest()[:24]


class Standing(StrEnum):
    COUNTS = "counts"
    """In the latest version."""
    KEPT = "kept"
    """It waits for the next version, or has been set aside."""
    CLAIMABLE = "claimable"
    """An earlier device of the same family has sent it."""
    ELSEWHERE = "elsewhere"
    """A later one has taken it over."""
    WITHDRAWN = "withdrawn"


class Withdrawal(OpenRecord):
    key: BatchKey
    forgotten: tuple[Tag, ...] = Field(default=(), description="Its samples that have gone")


class BatchSync(OpenRecord):
    family: Family
    stamp: str = Field(default="", max_length=64, description="Of the last list that it has read")
    withdrawals: tuple[Withdrawal, ...] = Field(default=(), max_length=MOST_BATCHES)
    claims: tuple[BatchKey, ...] = Field(default=(), max_length=MOST_BATCHES)
    forgets_earlier: bool = Field(
        default=False, description="A sample has gone that may be in a batch of an earlier network"
    )


class ListedBatch(OpenRecord):
    key: BatchKey
    label: int = Field(ge=0, description="Its class's number")
    members: Members
    rung: int = Field(ge=0, description="The largest that it was run at")
    standing: Standing
    forgotten: tuple[Tag, ...] = ()


class BatchList(OpenRecord):
    stamp: str
    batches: tuple[ListedBatch, ...] | None = Field(description="None if the stamp is the same")
    set_aside: str | None = Field(default=None, description="Why some of them do not count")
