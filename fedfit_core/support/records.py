"""Base classes for validated records, and readable messages when validation fails."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fedfit_core.support.errors import InputError

_MOST_MISTAKES_SHOWN = 5


class StrictRecord(BaseModel):
    """For what people write, where an unknown key is a typing mistake."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class OpenRecord(BaseModel):
    """For what programs exchange, where an unknown key comes from a later release."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)


def build_validators_late() -> None:
    """Of the records that are imported from now on, each on its first use.

    That shortens a process's start, but is safe only where a single thread validates.
    """
    for base in (StrictRecord, OpenRecord):
        base.model_config["defer_build"] = True


def describe_mistakes(errors: Iterable[Mapping[str, Any]]) -> str:
    """Name each of pydantic's errors by its key, without echoing the input."""
    lines = []
    for error in list(errors)[:_MOST_MISTAKES_SHOWN]:
        key = ".".join(str(part)[:80] for part in error["loc"])
        reason = error["msg"].removeprefix("Value error, ")[:400]
        if error["type"] == "extra_forbidden":
            reason = "unknown key"
        elif error["type"] == "too_short":
            reason = f"give at least {error['ctx']['min_length']}"
        elif error["type"] == "too_long":
            reason = f"give at most {error['ctx']['max_length']:,}"
        lines.append(f"{key}: {reason}" if key else reason)
    return "; ".join(lines)


@contextmanager
def validating(subject: str, raises: type[InputError] = InputError) -> Iterator[None]:
    """Turn a pydantic failure inside the block into one of fedfit's errors."""
    try:
        yield
    except ValidationError as error:
        raise raises(f"{subject}: {describe_mistakes(error.errors())}") from error
