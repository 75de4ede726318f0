"""Where simulated devices' jobs are computed. Each runs on one thread, so results repeat."""

import queue
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, Protocol

from edge_sdk.worker.link import Arguments, Link, Result, Worker
from edge_sdk.worker.process import ChildWorker
from fedfit_core.support.errors import StoppedError


class Backend(Worker, Protocol):
    """A worker that many threads may call."""

    slots: int
    """How many jobs it computes at once."""

    def interrupt(self) -> None:
        """Make the calls under way, and any later ones, raise `StoppedError`."""


class LocalBackend:
    """The SDK's own worker process, once for each core."""

    def __init__(self, slots: int, log_folder: Path) -> None:
        self.slots = slots
        self._stopped = threading.Event()
        self._workers = [
            ChildWorker(1, log_folder / f"worker-{slot}.log", self._supervise)
            for slot in range(slots)
        ]
        # Last in, first out: a small fleet never starts the processes that it does not need.
        self._idle = queue.LifoQueue[ChildWorker]()
        for worker in self._workers:
            self._idle.put(worker)

    def run(
        self,
        job: Callable[Concatenate[Link, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        worker = self._idle.get()
        try:
            self._supervise()
            return worker.run(job, *args, **kwargs)
        finally:
            self._idle.put(worker)

    def interrupt(self) -> None:
        self._stopped.set()

    def stop(self) -> None:
        self.interrupt()
        for worker in self._workers:
            worker.stop()

    def _supervise(self) -> bool:
        if self._stopped.is_set():
            raise StoppedError("the simulation was stopped")
        return False
