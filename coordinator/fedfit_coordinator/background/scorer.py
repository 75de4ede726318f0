"""Score versions on their validation sets, in a thread of its own."""

import logging
import threading

from fedfit_coordinator.admin.validation import Validation
from fedfit_coordinator.store.database import OUTAGES
from fedfit_coordinator.store.federations import FederationGoneError

_TICK_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Scorer(threading.Thread):
    def __init__(self, validating: Validation) -> None:
        super().__init__(name="fedfit-scorer", daemon=True)
        self._validating, self._stopping = validating, threading.Event()

    def run(self) -> None:
        while not self._stopping.is_set():
            try:
                if self._validating.score_next(self._stopping.is_set):
                    continue
            except (*OUTAGES, FederationGoneError):
                pass  # The sweeper reports an outage, and a deleted federation needs no scores.
            except Exception:
                logger.exception("could not score a version")
            self._stopping.wait(_TICK_SECONDS)

    def stop(self) -> None:
        self._stopping.set()
        self.join()
