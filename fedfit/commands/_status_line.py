"""Show what a device is doing: all of it on a terminal, and in a log its start and long waits."""

import threading
from collections.abc import Callable

from edge_sdk import Phase, Status
from fedfit.terminal import format_bar, is_interactive, note

# Every round ends in a short wait, which is no news.
_NOTABLE_WAIT_SECONDS = 10.0
_START = (Phase.JOINING, Phase.LOADING, Phase.MEASURING, Phase.TRAINING, Phase.PERSONALISING)


class StatusLine:
    """Call it with each new status. `show` is a `live_line`'s."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._line = show, ""
        self._timer: threading.Timer | None = None
        self._unseen = set(_START)

    def __call__(self, status: Status) -> None:
        line = self._line = f"{status.phase}: {status.detail}"
        if is_interactive():
            self._show(line if status.progress is None else f"{line} {format_bar(status.progress)}")
        elif status.phase not in (Phase.WAITING, Phase.PAUSED):
            if status.phase in self._unseen:
                self._unseen.remove(status.phase)
                note(line)
            if self._timer:
                self._timer.cancel()
            self._timer = None
        elif not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(_NOTABLE_WAIT_SECONDS, lambda: note(self._line))
            self._timer.daemon = True
            self._timer.start()
