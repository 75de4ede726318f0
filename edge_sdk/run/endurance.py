"""The rule by which a background run outlasts trouble: it reports it, waits, and starts again."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from edge_sdk.run.control import QUICK_ATTEMPTS, Control, Restart, retry_delay
from edge_sdk.status import Phase
from fedfit_core.support.errors import (
    BudgetError,
    Cause,
    DataError,
    FedfitError,
    ForeignStateError,
    InputError,
    MissingDataError,
    MissingExtraError,
    PrivacyError,
    Refusal,
    RefusedError,
    StateError,
    StoppedError,
)

Result = TypeVar("Result")

logger = logging.getLogger(__name__)

# Starting again can cost a worker and a download, so this is longer than for the network.
_LONGEST_DELAY_SECONDS = 300.0
_SETTLED_SECONDS = 1800.0


@dataclass
class Record:
    """What has worked so far. Trouble with any of that is no mistake of the app's."""

    token: bool = False
    data: bool = False
    budget: bool = False
    training: bool = False
    """In this run or an earlier one."""
    rounds: int = 0
    """Accepted in this run."""
    last_round: int = 0
    """In which it was accepted last."""


def ends_run(error: Exception, record: Record, repeats: int) -> bool:
    """Only a stop, an admin, or a mistake that waiting cannot mend."""
    match error:
        case StoppedError() | Restart() | ForeignStateError() | MissingExtraError():
            return True
        case PrivacyError():
            return True
        case RefusedError(cause=Cause.SHUT_OUT) | RefusedError(code=Refusal.UPGRADE_REQUIRED):
            return True
        case RefusedError(code=Refusal.UNAUTHORISED) | RefusedError(cause=Cause.PROXY):
            return not record.token
        case MissingDataError():
            return not (record.data or record.training)
        case DataError():
            return not record.data
        case BudgetError():
            return not record.budget
        case StateError() | OSError():
            return False
        case InputError() | RefusedError() if not record.token:
            return True
    # Such as a crash of the worker, or a learning rate that diverges.
    return not record.training and repeats >= QUICK_ATTEMPTS


def endure(attempt: Callable[[], Result], control: Control, record: Record) -> Result:
    rng, failures, told = random.Random(), 0, ""
    repeats = 0
    while True:
        rounds, began = record.rounds, time.monotonic()
        try:
            return attempt()
        except Exception as error:
            has_lasted = time.monotonic() - began > _SETTLED_SECONDS
            has_recovered = has_lasted or record.rounds > rounds
            record.budget |= has_lasted
            failures = 1 if has_recovered else failures + 1
            repeats = 1 if has_recovered or told != str(error) else repeats + 1
            if ends_run(error, record, repeats):
                raise
            if repeats == 1:
                is_bug = not isinstance(error, FedfitError | OSError)
                logger.warning("%s; trying again", told := str(error), exc_info=is_bug)
        control.report(Phase.WAITING, f"{told}; trying again")
        control.on_trouble()
        control.sleep(retry_delay(failures, None, rng, _LONGEST_DELAY_SECONDS))
