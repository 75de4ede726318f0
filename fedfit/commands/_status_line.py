"""Show what a device is doing: all of it on a terminal, and elsewhere only why it waits."""

from collections import deque
from collections.abc import Callable

from edge_sdk import Phase, Status
from fedfit.terminal import format_bar, is_interactive, note


def status_printer(show: Callable[[str], None]) -> Callable[[Status], None]:
    printed: deque[str] = deque(maxlen=2)

    def print_status(status: Status) -> None:
        line = f"{status.phase}: {status.detail}"
        if is_interactive():
            show(line if status.progress is None else f"{line} {format_bar(status.progress)}")
        elif status.phase in (Phase.WAITING, Phase.PAUSED) and line not in printed:
            printed.append(line)
            note(line)

    return print_status
