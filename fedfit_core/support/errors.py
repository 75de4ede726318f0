"""The public errors, grouped by how a caller recovers.

FedfitError
├── InputError          mend an argument or a file
│   ├── DataError       ...an image, a folder or a label
│   └── FormatError     ...a model file, a payload or a state file
├── PrivacyError        join a federation that protects more
├── BudgetError         raise the budget
├── MissingExtraError   install the extra
├── RefusedError        the coordinator said no
├── UnreachableError    the coordinator did not answer; try later
├── StateError          the state folder is locked, full or someone else's
├── WorkerError         the child process failed
│   └── OutOfMemoryError
├── StoppedError        the app itself called stop
└── WaitTimeoutError    the caller's timeout passed
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum


class FedfitError(Exception):
    """Base class. The message is meant for the user and names the cause."""


class InputError(FedfitError, ValueError):
    """An argument, a setting or a file is wrong."""


class DataError(InputError):
    """An image, a recording or a label cannot be used."""


class MissingDataError(DataError):
    """A folder or file that is not there or cannot be read, and may come back."""


class FormatError(InputError):
    """A model file or a message is damaged, or from a later release."""


class PrivacyError(FedfitError):
    """The device will not give what the federation asks for."""


class BudgetError(FedfitError):
    """No model size fits. `smallest` is the least value of the budget's `field` that would."""

    def __init__(self, field: str, given: float, smallest: float) -> None:
        super().__init__(field, given, smallest)
        self.field, self.given, self.smallest = field, given, smallest

    def __str__(self) -> str:
        return (
            f"no model size fits {self.field}={self.given:.10g} on this device; "
            f"the smallest budget that would is {self.field}={self.smallest:.10g}"
        )


class MissingExtraError(FedfitError):
    """An optional dependency is needed. The message says how to install it."""


class Refusal(StrEnum):
    """Why the coordinator refused a request: the `code` of its error responses."""

    UNAUTHORISED = "unauthorised"
    FORBIDDEN = "forbidden"
    COPIED = "copied"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    ROUND_CLOSED = "round_closed"
    TOO_LARGE = "too_large"
    INVALID = "invalid"
    TOO_OFTEN = "too_often"
    TOO_SLOW = "too_slow"
    UNAVAILABLE = "unavailable"
    UPGRADE_REQUIRED = "upgrade_required"


class Cause(StrEnum):
    """Tells refusals of one code apart, where a device has to treat them differently."""

    NO_TOKEN = "no_token"
    SHUT_OUT = "shut_out"
    """An admin has revoked or erased the device, or deleted its federation."""
    PROXY = "proxy"
    """Something on the way refused it. No coordinator says this."""
    LOST_PIECES = "lost_pieces"


class RefusedError(FedfitError):
    """`code` is a `Refusal`, or another string from a later coordinator."""

    def __init__(self, code: str, detail: str, cause: str | None = None) -> None:
        super().__init__(code, detail, cause)
        self.code, self.detail, self.cause = code, detail, cause

    def __str__(self) -> str:
        return self.detail


class UnreachableError(FedfitError):
    """`retry_after` is the coordinator's hint in seconds, where it gave one."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotCoordinatorError(UnreachableError, InputError):
    """Something else answered: either the URL is wrong, or a portal or a proxy is in the way."""


class StateError(FedfitError):
    """The state folder is in use, full, read-only or another device's."""


class ForeignStateError(StateError):
    """The state folder is another device's, or another federation's."""


class WorkerError(FedfitError):
    """The worker process failed. Its output is in `worker.log` in the state folder."""


class OutOfMemoryError(WorkerError):
    """The worker ran out of memory."""


class StoppedError(FedfitError):
    """`stop` was called during the run."""


class WaitTimeoutError(FedfitError, TimeoutError):
    """The timeout has passed. Nothing that was done by then is lost."""


@contextmanager
def blaming(
    subject: str, *kinds: type[Exception], raises: type[FedfitError] = DataError
) -> Iterator[None]:
    """Report these kinds of failure inside the block as "subject: cause"."""
    try:
        yield
    except kinds as error:
        raise raises(f"{subject}: {getattr(error, 'strerror', None) or error}") from error
