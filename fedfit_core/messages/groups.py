"""The JSON of secure aggregation. Devices mask in groups, and a member is known by its place."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from fedfit_core.support.records import OpenRecord

FEWEST_HOLDERS = 3
"""A sum of two would show each what the other sent."""
LARGEST_GROUP = 32

PublicKeys = Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")]
"""Two X25519 keys: one to encrypt shares, and one to agree on masks."""
Places = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=LARGEST_GROUP)]


class Phase(StrEnum):
    WAITING = "waiting"
    SHARE = "share"
    UPLOAD = "upload"
    UNMASK = "unmask"
    COUNTED = "counted"
    DROPPED = "dropped"

    @property
    def needs_answer(self) -> bool:
        return self in (Phase.SHARE, Phase.UPLOAD, Phase.UNMASK)


class GroupMember(OpenRecord):
    keys: PublicKeys
    rung: int = Field(ge=0)
    images: int = Field(ge=1, description="Rounded, and capped by `max_weight`")


class GroupPlan(OpenRecord):
    """All members see the same, or they cannot read each other's shares."""

    members: tuple[GroupMember, ...] = Field(min_length=FEWEST_HOLDERS, max_length=LARGEST_GROUP)
    is_sums: bool = Field(description="Of features, and not of changes to weights")
    limits: dict[str, Annotated[float, Field(gt=0)]] = Field(
        description="The largest value that a member sends of each tensor"
    )


class GroupView(OpenRecord):
    """What a device has to do next, with all that it needs for that."""

    phase: Phase
    detail: str = ""
    plan: GroupPlan | None = None
    sharers: Places = Field(default=(), description="Those whose shares arrived")
    survivors: Places = Field(default=(), description="Those whose masked upload arrived too")
    shares: tuple[Annotated[str, Field(pattern=r"^([0-9a-f]{2})+$")], ...] = Field(
        default=(), description="From each sharer, encrypted"
    )

    @property
    def share_messages(self) -> list[bytes]:
        return [bytes.fromhex(text) for text in self.shares]
