"""What stands between a job and whoever runs it, and how its cost and failures get back."""

import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from fedfit_core.support.errors import FedfitError, OutOfMemoryError, WorkerError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ALLOCATION_FAILURES = (
    "can't allocate memory",
    "bad_alloc",
    "bad allocation",
    "failed to allocate",
    "not enough memory",
    "out of memory",
)


class Link:
    """A job's line to the app. This one, for jobs run in-process, leads nowhere."""

    def progress(self, detail: str, fraction: float | None = None) -> None:
        pass

    def checkpoint(self) -> None:
        """Blocks while the app holds training still."""

    def spend(self, images: int, macs: int, passes: float = 1) -> None:
        """Arithmetic outside torch, for a simulated clock. A training step has up to 3 passes."""

    def now(self) -> float:
        """Seconds on a clock that stands still during a hold."""
        return time.perf_counter()


class Worker(Protocol):
    def run(
        self,
        job: Callable[Concatenate[Link, Arguments], Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result: ...

    def stop(self) -> None:
        """Give the memory back. The next job starts afresh."""


def as_fedfit_error(error: Exception) -> FedfitError:
    if isinstance(error, FedfitError):
        return error
    traceback.print_exception(error)
    text = str(error).lower()
    if isinstance(error, MemoryError) or any(sign in text for sign in _ALLOCATION_FAILURES):
        return OutOfMemoryError("the worker ran out of memory")
    return WorkerError(f"the worker failed: {type(error).__name__}: {error}")


def peak_resident_bytes() -> int:
    if sys.platform == "linux":
        # getrusage would report the parent's peak, which survives exec.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    elif sys.platform == "win32":  # noqa: RET505
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
