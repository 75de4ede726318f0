"""Track what earlier jobs left in the worker, whose memory does not shrink until it ends."""

from edge_sdk.worker import jobs
from edge_sdk.worker.link import Worker


class Residue:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._largest_rung: int | None = None
        self._did_light_work = False

    @property
    def holds_torch(self) -> bool:
        return self._largest_rung is not None

    def clear(self) -> None:
        self._worker.stop()
        self._largest_rung, self._did_light_work = None, False

    def inflates(self, rung: int) -> bool:
        """Whether the worker's peak may be above what training this rung needs."""
        return self._did_light_work or (
            self._largest_rung is not None and self._largest_rung < rung
        )

    def prepare_training(self, rung: int, *, alone: bool) -> None:
        if alone and self.inflates(rung):
            self.clear()
        self._largest_rung = rung if self._largest_rung is None else min(rung, self._largest_rung)
        self._worker.run(jobs.start_torch)

    def prepare_light_work(self, *, alone: bool) -> None:
        """Before decoding, planning or personalising, none of which needs torch."""
        if alone and self.holds_torch:
            self.clear()
        self._did_light_work = True
