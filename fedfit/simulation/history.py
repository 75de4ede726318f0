"""What has happened in a run so far. It is saved with each checkpoint."""

from typing import Literal

from pydantic import BaseModel

from fedfit_core.records import OpenRecord


class Trip(OpenRecord):
    """One device's part in one round."""

    device: int
    ends_at: float
    """When its update reaches the coordinator, or else its lease runs out."""
    download_bytes: int
    upload_bytes: int
    training_seconds: float
    cpu_seconds: float


class Usage(BaseModel):
    """Summed over tasks."""

    tasks: int = 0
    updates: int = 0
    """Those that arrived in time."""
    download_bytes: int = 0
    upload_bytes: int = 0
    training_seconds: float = 0
    """Simulated."""
    cpu_seconds: float = 0
    """Real, and so the one figure that differs from run to run."""

    def add(self, trip: Trip) -> None:
        self.tasks += 1
        self.download_bytes += trip.download_bytes
        self.upload_bytes += trip.upload_bytes
        self.training_seconds += trip.training_seconds
        self.cpu_seconds += trip.cpu_seconds


class CurvePoint(OpenRecord):
    round: int
    simulated_seconds: float
    bytes: int
    personal_accuracy: float


class History(BaseModel):
    format: Literal[1] = 1
    join_token: str
    now: float = 0
    rounds_completed: int = 0
    calls: int = 0
    """How often devices were called up, which seeds the next choice."""
    under_way: list[Trip] = []
    have_worked: set[int] = set()
    """The devices that have an update in the open round, or are at work on one."""
    usage: dict[str, Usage] = {}
    """By tier."""
    curve: list[CurvePoint] = []

    def total(self) -> Usage:
        tiers = [usage.model_dump() for usage in self.usage.values()]
        return Usage(**{key: sum(tier[key] for tier in tiers) for key in Usage.model_fields})
