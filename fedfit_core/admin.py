"""The JSON that the coordinator returns to admins."""

from pydantic import JsonValue

from fedfit_core.records import OpenRecord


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
    updates_per_round: int | None
    quorum: int
    deadline_seconds: float
    ladder: list[RungStatus]


class CreatedFederation(FederationStatus):
    join_token: str
    """Shown only here: the coordinator keeps a hash."""
    url: str
    """Where devices reach the coordinator."""
