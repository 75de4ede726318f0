"""The retry policy: which errors end a run, and how long it waits after the others."""

import random
from collections import Counter
from dataclasses import dataclass, field

from fedfit_core.support.errors import (
    BudgetError,
    Cause,
    DataError,
    ForeignStateError,
    InputError,
    MissingDataError,
    MissingExtraError,
    PrivacyError,
    Refusal,
    RefusedError,
    StateError,
    UnreachableError,
)

QUICK_ATTEMPTS = 5
"""For a first contact or a plain fetch, where a wrong URL should not take long to learn of."""
LONGEST_HINT_SECONDS = 3600.0

_FIRST_DELAY_SECONDS = 0.25
# Other trouble than the network's can cost a worker and a download at each try.
_LONGEST_NETWORK_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 30.0, 300.0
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
    unanswered: Counter[object] = field(default_factory=Counter)
    """For each kind of step, its tries in a row that did not reach the coordinator."""
    failures: list[str] = field(default_factory=list)
    """The messages of all other errors, since the last round or the last long calm."""
    calm_since: float = 0

    def note_round(self, number: int) -> None:
        self.rounds, self.last_round, self.training = self.rounds + 1, number, True
        self.failures.clear()

    def note_failure(self, error: Exception, now: float) -> int:
        """Returns how often it has come in a row, up to the number that is too many."""
        if now - self.calm_since > _SETTLED_SECONDS:
            self.budget, self.failures = True, []
        self.failures, self.calm_since = [*self.failures[-20:], str(error)], now
        latest = self.failures[::-1][:QUICK_ATTEMPTS]
        return next((n for n, one in enumerate(latest) if one != latest[0]), len(latest))


def ends_run(error: Exception, record: Record, repeats: int) -> bool:
    """For a run in the background: only an admin, or a mistake that waiting cannot mend."""
    match error:
        case ForeignStateError() | MissingExtraError() | PrivacyError():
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


def retry_delay(error: Exception, failures: int, rng: random.Random) -> float:
    """Doubling, never before the hint, and jittered so that a fleet does not return at once."""
    hint, longest = 0.0, _LONGEST_DELAY_SECONDS
    if isinstance(error, UnreachableError):
        hint, longest = error.retry_after or 0, _LONGEST_NETWORK_DELAY_SECONDS
    backoff = min(longest, _FIRST_DELAY_SECONDS * 2.0 ** min(failures - 1, 20))
    return min(hint, LONGEST_HINT_SECONDS) + rng.uniform(backoff / 2, backoff)
