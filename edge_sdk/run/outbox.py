"""Put an update on disk, where it waits until the coordinator has answered for it."""

from edge_sdk.jobs import TrainedRound
from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept, PendingUpdate
from edge_sdk.status import RoundReport
from fedfit_core.formats import wire
from fedfit_core.messages.protocol import Task, UpdateReport

_SUFFIX = ".safetensors"


def put(
    state: StateFolder,
    task: Task,
    trained: TrainedRound,
    report: RoundReport,
    source: str,
    seconds_to_spare: float | None,
) -> None:
    memory, remainder = (
        state.write_blob(data, _SUFFIX) if data else None
        for data in (trained.memory, trained.remainder)
    )
    digest = wire.digest_of(trained.update)
    pending = PendingUpdate(
        task_id=task.id,
        file=state.write_blob(trained.update, _SUFFIX),
        kept=Kept(memory=memory, remainder=remainder, source=source, digest=digest),
        report=report,
        seconds_to_spare=seconds_to_spare,
    )
    state.commit(pending=pending)


def put_repeat(
    state: StateFolder, task: Task, widths: dict[str, int], images: int, waited: float
) -> None:
    """An update that only says that the last one still stands."""
    kept = state.saved.kept
    facts = UpdateReport(images=images, steps=0, loss=0, seconds=0, repeats=kept.digest)
    update = wire.encode(wire.Payload(), facts)
    report = RoundReport(
        round=task.round,
        accepted=False,
        rung=task.rung,
        widths=widths,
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
    file = state.write_blob(update, _SUFFIX)
    pending = PendingUpdate(
        task_id=task.id, file=file, kept=kept, report=report, seconds_to_spare=None
    )
    state.commit(pending=pending)
