"""The worker's end: run jobs from the pipe at low priority, and never outlive the app."""

import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from edge_sdk.worker.link import Link, as_fedfit_error
from fedfit_core.support.process import take_standard_input, without_collection
from fedfit_core.support.records import build_validators_late


class _PipeLink(Link):
    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._held_seconds = 0.0
        self._last_detail = ""
        self.released = threading.Event()
        self.released.set()

    def send(self, kind: str, value: object) -> None:
        pickle.dump((kind, value), self._pipe, pickle.HIGHEST_PROTOCOL)
        self._pipe.flush()

    def progress(self, detail: str, fraction: float | None = None) -> None:
        if detail != self._last_detail:
            self._last_detail = detail
            self.send("progress", (detail, fraction))

    def checkpoint(self) -> None:
        if not self.released.is_set():
            began = time.perf_counter()
            self.released.wait()
            self._held_seconds += time.perf_counter() - began

    def now(self) -> float:
        return time.perf_counter() - self._held_seconds


def _step_back() -> None:
    """Let the app have the processor first, and let the kernel kill this process first."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        import psutil

        psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        os.nice(10)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("800")


def _receive(pipe: IO[bytes], jobs: "queue.SimpleQueue[Any]", link: _PipeLink) -> NoReturn:
    try:
        while True:
            kind, value = pickle.load(pipe)
            if kind == "job":
                jobs.put(value)
            elif value:
                link.released.clear()
            else:
                link.released.set()
            del value
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _watch_parent(parent: int) -> NoReturn:
    """The pipe alone is not enough: a process that the app forked keeps it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(0)


def _run_job(link: _PipeLink, job: Any, args: Any, kwargs: Any) -> None:
    try:
        result = job(link, *args, **kwargs)
    except Exception as error:
        link.send("error", as_fedfit_error(error))
    else:
        link.send("result", result)


def main() -> NoReturn:
    # Libraries print. Keep them off the pipe.
    link = _PipeLink(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)
    _step_back()
    build_validators_late()
    jobs, pipe = queue.SimpleQueue[Any](), take_standard_input()
    threading.Thread(target=_watch_parent, args=(os.getppid(),), daemon=True).start()
    # Unpickling the first job imports what the jobs need.
    with without_collection():
        threading.Thread(target=_receive, args=(pipe, jobs, link), daemon=True).start()
        # The app sends one job at a time, so this one keeps its turn.
        jobs.put(jobs.get())
        from fedfit_export.runtime import flush_denormals
    flush_denormals()
    while True:
        _run_job(link, *jobs.get())


if __name__ == "__main__":
    main()
