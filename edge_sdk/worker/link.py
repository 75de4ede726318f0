"""What stands between a job and whoever runs it."""

import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Link:
    """A job's line to the app. This one, for jobs run in-process, leads nowhere."""

    def progress(self, detail: str, fraction: float | None = None) -> None:
        pass

    def checkpoint(self) -> None:
        """Blocks while the app holds training still."""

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
