"""The JSON between admins and the coordinator. Times are seconds since the epoch."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from fedfit_core.federation import JOIN_TOKEN_DAYS, FederationName, Label
from fedfit_core.records import OpenRecord, StrictRecord


class RungStatus(OpenRecord):
    widths: dict[str, int]
    parameters: int
    macs: int
    rounds_trained: int
    devices: int


class FederationSummary(OpenRecord):
    name: str
    method: str
    finished: bool
    rounds_completed: int
    rounds: int | None
    devices: int


class FederationList(OpenRecord):
    federations: list[FederationSummary]


class FederationStatus(FederationSummary):
    version: int
    waiting_for: str
    updates: int
    """Accepted over all rounds."""
    loss: float | None
    """The devices' mean training loss in the last completed round."""
    classes: tuple[str, ...]
    image_shape: tuple[int, int, int]
    settings: dict[str, JsonValue]
    policy: dict[str, JsonValue]
    ladder: list[RungStatus]


class CreatedFederation(FederationStatus):
    join_token: str
    """Shown only here: the coordinator keeps a hash."""
    url: str
    """Where devices reach the coordinator."""


class NewToken(StrictRecord):
    role: Literal["admin", "read", "join"]
    federation: FederationName | None = Field(default=None, description="Of a join token")
    label: Label | None = None
    days: float | None = Field(
        default=None,
        ge=0,
        le=36_500,
        description=f"Until it expires; 0 is never. By default {JOIN_TOKEN_DAYS} for a join token",
    )
    max_uses: int | None = Field(default=None, ge=1, le=10**9, description="Devices that it admits")

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role == "join" and not self.federation:
            raise ValueError("a join token needs a federation")
        if self.role != "join" and (self.federation or self.max_uses):
            raise ValueError("only a join token has a federation or a number of uses")
        return self

    @property
    def lifetime_days(self) -> float:
        return (JOIN_TOKEN_DAYS * (self.role == "join")) if self.days is None else self.days


class TokenStatus(OpenRecord):
    id: int
    role: str
    federation: str | None
    label: str | None
    created_at: float
    expires_at: float | None
    revoked_at: float | None
    uses: int
    max_uses: int | None


class CreatedToken(TokenStatus):
    token: str


class TokenList(OpenRecord):
    tokens: list[TokenStatus]


class DeviceStatus(OpenRecord):
    id: int
    name: str
    rung: int | None
    profile: dict[str, JsonValue] | None
    enrolled_at: float
    last_seen_at: float
    revoked_at: float | None


class DeviceList(OpenRecord):
    devices: list[DeviceStatus]
