"""Put an update on disk, where it waits until the coordinator has answered for it."""

from edge_sdk.jobs import TrainedRound
from edge_sdk.state.blobs import PAYLOAD_SUFFIX
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept, PendingUpdate
from edge_sdk.status import RoundReport
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Task, UpdateReport


def put(
    state: StateFolder,
    task: Task,
    trained: TrainedRound,
    report: RoundReport,
    source: str,
    seconds_to_spare: float | None,
) -> None:
    with state.changing:
        memory, remainder = (
            state.write_blob(data, PAYLOAD_SUFFIX) if data else None
            for data in (trained.memory, trained.remainder)
        )
        digest = wire.digest_of(trained.update)
        kept = Kept(memory=memory, remainder=remainder, source=source, digest=digest)
        _commit(state, task, trained.update, kept, report, seconds_to_spare)


def put_repeat(
    state: StateFolder, spec: FederationSpec, task: Task, images: int, waited: float
) -> None:
    """An update that only says that the last one still stands."""
    kept = state.saved.kept
    facts = UpdateReport(
        images=images, steps=0, loss=0, seconds=0, repeats=kept.digest, roster_id=spec.roster_id
    )
    update = wire.encode(wire.Payload(), facts)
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
    )
    _commit(state, task, update, kept, report, None)


def _commit(
    state: StateFolder,
    task: Task,
    update: bytes,
    kept: Kept,
    report: RoundReport,
    seconds_to_spare: float | None,
) -> None:
    with state.changing:
        file = state.write_blob(update, PAYLOAD_SUFFIX)
        pending = PendingUpdate(
            task_id=task.id, file=file, kept=kept, report=report, seconds_to_spare=seconds_to_spare
        )
        state.commit(pending=pending)
