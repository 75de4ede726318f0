"""Put an update on disk, where it waits until the coordinator has answered for it."""

from dataclasses import replace

from edge_sdk.jobs import TrainedRound
from edge_sdk.run.discretion import Discretion
from edge_sdk.run.grouping import Grouping
from edge_sdk.state.blobs import PAYLOAD_SUFFIX
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept, PendingUpdate
from edge_sdk.status import RoundReport
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Task, UpdateReport


class Outbox:
    """Every update passes through here, and is protected before it is written."""

    def __init__(
        self, spec: FederationSpec, state: StateFolder, discretion: Discretion, grouping: Grouping
    ) -> None:
        self._spec, self._state = spec, state
        self._discretion, self._grouping = discretion, grouping

    def put(
        self,
        task: Task,
        trained: TrainedRound,
        report: RoundReport,
        source: str,
        seconds_to_spare: float | None,
    ) -> None:
        state, secret = self._state, None
        upload = update = self._discretion.released(trained.update)
        if self._spec.privacy.secure_aggregation:
            upload, secret = self._grouping.announcement(update)
        with state.changing:
            memory, remainder = (
                state.write_blob(data, PAYLOAD_SUFFIX) if data else None
                for data in (trained.memory, trained.remainder)
            )
            digest = wire.digest_of(upload)
            pending = PendingUpdate(
                task_id=task.id,
                file=state.write_blob(upload, PAYLOAD_SUFFIX),
                kept=Kept(memory=memory, remainder=remainder, source=source, digest=digest),
                report=replace(report, upload_bytes=len(upload)),
                seconds_to_spare=seconds_to_spare,
                masking=self._grouping.masking(update, secret) if secret else None,
            )
            state.commit(pending=pending)

    def put_repeat(self, task: Task, images: int, waited: float, source: str) -> None:
        """An update that only says that the last one still stands."""
        state, spec, kept = self._state, self._spec, self._state.saved.kept
        facts = UpdateReport(
            images=images, steps=0, loss=0, seconds=0, repeats=kept.digest, roster_id=spec.roster_id
        )
        update = wire.encode(wire.Payload(), self._discretion.update_report(facts))
        report = RoundReport(
            round=task.round,
            accepted=False,
            rung=task.rung,
            widths=spec.ladder[task.rung],
            images=images,
            steps=0,
            loss=0,
            waiting_seconds=waited,
            download_seconds=0,
            training_seconds=0,
            upload_seconds=0,
            download_bytes=0,
            upload_bytes=len(update),
            worker_peak_bytes=0,
            macs_fraction=spec.macs_fraction(spec.ladder[task.rung]),
        )
        with state.changing:
            pending = PendingUpdate(
                task_id=task.id,
                file=state.write_blob(update, PAYLOAD_SUFFIX),
                kept=kept.model_copy(update={"source": source}),
                report=report,
                seconds_to_spare=None,
            )
            state.commit(pending=pending)
