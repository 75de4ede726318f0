"""The `fedfit` command and the admin's API: the one place that sees both sides."""

from typing import TYPE_CHECKING, Any

from fedfit_core.support.errors import FedfitError, InputError, RefusedError, UnreachableError

if TYPE_CHECKING:
    from fedfit.admin.client import Admin

__all__ = ["Admin", "FedfitError", "InputError", "RefusedError", "UnreachableError"]


def __getattr__(name: str) -> Any:
    # Late, so that `fedfit --help` loads no library.
    if name == "Admin":
        from fedfit.admin.client import Admin

        return Admin
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
