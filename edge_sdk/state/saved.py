"""What `state.json` holds."""

from edge_sdk.status import RoundReport
from fedfit_core.messages.protocol import Enrolment, NewRun
from fedfit_core.support.records import OpenRecord
from fedfit_export import ModelInfo

FORMAT = 1


class SavedModel(OpenRecord):
    file: str
    info: ModelInfo
    fits: dict[str, float]
    """The serving limits that it was last found to meet."""
    is_withdrawn: bool = False
    """It predicts only until there is another."""
    lean: float | None = None
    accuracy: float | None = None
    images: int = 0
    """That accuracy was measured on so many, before the head was fitted to them."""


class Kept(OpenRecord):
    """The files that one round leaves for the next."""

    memory: str | None = None
    """The method's own."""
    remainder: str | None = None
    """What compression left out of the update."""
    source: str | None = None
    digest: str | None = None
    """Of an update that the coordinator keeps: what it was made from, and how to name it."""


class PendingUpdate(OpenRecord):
    """A trained round that the coordinator has not acknowledged yet."""

    task_id: int
    file: str
    kept: Kept
    report: RoundReport
    seconds_to_spare: float | None
    """Of its lease, when training ended. None if it began too late for that to say anything."""
    times_too_large: int = 0


class Saved(OpenRecord):
    format: int = FORMAT
    key: str
    join_token_hash: str | None = None
    enrolment: Enrolment | None = None
    run: NewRun | None = None
    run_confirmed: bool = False
    rounds_trained: int = 0
    model: SavedModel | None = None
    kept: Kept = Kept()
    pending: PendingUpdate | None = None
    rollback_version: int = 0
    rollback_id: str | None = None
    """Both of the last rollback that it has followed."""
    added_folder: str = "added-images"

    def files(self) -> set[str | None]:
        names = {self.kept.memory, self.kept.remainder, self.model.file if self.model else None}
        if self.pending:
            names |= {self.pending.file, self.pending.kept.memory, self.pending.kept.remainder}
        return names
