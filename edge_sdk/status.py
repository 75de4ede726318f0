"""What a device tells its app."""

from dataclasses import dataclass
from enum import StrEnum

from fedfit_export import ModelInfo


class Phase(StrEnum):
    IDLE = "idle"
    JOINING = "joining"
    LOADING = "loading"
    MEASURING = "measuring"
    WAITING = "waiting"
    TRAINING = "training"
    UPLOADING = "uploading"
    PERSONALISING = "personalising"
    PAUSED = "paused"
    FAILED = "failed"


@dataclass(frozen=True)
class Status:
    phase: Phase
    detail: str
    """A sentence for people, such as what the device is waiting for."""
    rounds_trained: int
    """Over the life of the state folder."""
    model: ModelInfo | None
    error: Exception | None = None
    """What ended the last run, in phase `FAILED`."""
    progress: float | None = None
    """From 0 to 1, while images are decoded."""


@dataclass(frozen=True)
class RoundReport:
    round: int
    accepted: bool
    """False if the round had closed before the update arrived."""
    rung: int
    widths: dict[str, int]
    images: int
    steps: int
    loss: float
    waiting_seconds: float
    download_seconds: float
    training_seconds: float
    upload_seconds: float
    download_bytes: int
    upload_bytes: int
    worker_peak_bytes: int


@dataclass(frozen=True)
class TrainingResult:
    rounds_trained: int
    """In this run."""
    federation_finished: bool
    model: ModelInfo
    hold_out_accuracy: float | None
    """Of the model now in use; None without labelled images in the hold-out."""
    images: int
    skipped: tuple[str, ...]
    """For each file that could not be read, its name and the cause."""
