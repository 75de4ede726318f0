"""Turn whatever a job raised into an error that the app can catch and read."""

import traceback

from fedfit_core.errors import FedfitError, OutOfMemoryError, WorkerError

_ALLOCATION_FAILURES = ("can't allocate memory", "bad_alloc", "failed to allocate", "out of memory")


def as_fedfit_error(error: Exception) -> FedfitError:
    if isinstance(error, FedfitError):
        return error
    traceback.print_exception(error)
    text = str(error).lower()
    if isinstance(error, MemoryError) or any(sign in text for sign in _ALLOCATION_FAILURES):
        return OutOfMemoryError("the worker ran out of memory")
    return WorkerError(f"the worker failed: {type(error).__name__}: {error}")
