"""Keep trying while the coordinator is away."""

import logging
import random
from collections.abc import Callable
from typing import TypeVar

from edge_sdk.control import Control
from edge_sdk.status import Phase
from fedfit_core.errors import UnreachableError

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

QUICK_ATTEMPTS = 5
"""For a first contact or a plain fetch, where a wrong URL should not take long to learn of."""

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 30.0
LONGEST_HINT_SECONDS = 3600.0


def retry_delay(failures: int, hint: float | None, rng: random.Random) -> float:
    """Doubling, never before the hint, and jittered so that a fleet does not return at once."""
    backoff = min(_LONGEST_DELAY_SECONDS, _FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 20))
    return min(hint or 0, LONGEST_HINT_SECONDS) + rng.uniform(backoff / 2, backoff)


def with_retries(
    step: Callable[[], Result], control: Control, attempts: int | None = None
) -> Result:
    """Without `attempts`, only a stop or the run's timeout ends the trying."""
    rng = random.Random()
    failures, activity = 0, control.activity
    while True:
        try:
            result = step()
        except UnreachableError as error:
            if (failures := failures + 1) == attempts:
                raise
            if failures == 1 and attempts is None:
                logger.warning("%s; trying again", error)
            control.report(Phase.WAITING, str(error))
            control.sleep(retry_delay(failures, error.retry_after, rng))
        else:
            if failures:
                control.report(*activity)
            return result
