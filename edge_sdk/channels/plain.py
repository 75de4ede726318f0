"""The plain channel: an update waits on disk, and is sent whole."""

from collections.abc import Callable
from dataclasses import replace

from edge_sdk.channels.noise import Stage
from edge_sdk.channels.privacy_filter import PrivacyFilter
from edge_sdk.learners.base import TrainedRound
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept, PendingUpdate
from edge_sdk.status import RoundReport
from fedfit_core.formats import wire
from fedfit_core.messages.entries import SealedEntry
from fedfit_core.messages.protocol import Task, UpdateReport

Post = Callable[[bool], None]
"""Uploads the pending file. With True, the answer may bring the next task."""


class Channel:
    """Every update passes through one, and is protected before it is written."""

    def __init__(self, state: StateFolder, reports: PrivacyFilter, stage: Stage) -> None:
        self._state, self.reports, self.stage = state, reports, stage

    def with_own_seed(self, task: Task) -> Task:
        return task

    def put(
        self,
        task_id: int,
        trained: TrainedRound,
        report: RoundReport,
        source: str,
        spare: float | None,
        entry: SealedEntry | None = None,
    ) -> None:
        """`source` says what it was made from, and `spare` how much of its lease is left."""
        state = self._state
        upload, completed = self._protect(trained.update, entry)
        with state.changing:
            memory, error_feedback = (
                state.write_blob(data) if data else None
                for data in (trained.memory, trained.error_feedback)
            )
            digest = wire.digest_of(upload)
            kept = Kept(memory=memory, remainder=error_feedback, source=source, digest=digest)
            state.commit(pending=completed(self._pending(task_id, upload, kept, report, spare)))

    def put_repeat(
        self, task_id: int, facts: UpdateReport, report: RoundReport, source: str
    ) -> None:
        """An update that only says that there is nothing new, and which one was the last."""
        state, kept = self._state, self._state.saved.kept
        upload = wire.encode(wire.Payload(), self.reports.update_report(facts))
        with state.changing:
            kept = kept.model_copy(update={"source": source})
            state.commit(pending=self._pending(task_id, upload, kept, report, None))

    def send(self, pending: PendingUpdate, post: Post) -> RoundReport | None:
        """Its report, which says whether it has counted. None while that is still open."""
        post(True)
        return replace(pending.report, accepted=True)

    def _protect(
        self, update: bytes, entry: SealedEntry | None
    ) -> tuple[bytes, Callable[[PendingUpdate], PendingUpdate]]:
        """What is uploaded, and a function that adds what else has to be kept for it."""
        return self.stage.apply(update, 1), lambda pending: pending

    def _pending(
        self, task_id: int, upload: bytes, kept: Kept, report: RoundReport, spare: float | None
    ) -> PendingUpdate:
        return PendingUpdate(
            task_id=task_id,
            file=self._state.write_blob(upload),
            kept=kept,
            report=replace(report, upload_bytes=len(upload)),
            seconds_to_spare=spare,
        )
