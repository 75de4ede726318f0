"""Where a user's data is, and what was noticed while it was listed."""

import logging
import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

from fedfit_core.support.files import expanded

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """A table of labels, or its folder, with what fedfit cannot tell by itself."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    path_column: str | None = None
    label_column: str | None = None
    """Each is a heading, or a column's number counted from 1."""
    images: str | os.PathLike[str] | None = None
    """The folder that its paths start from."""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__

    @property
    def hints(self) -> dict[str, str]:
        return {key: str(value) for key, value in vars(self).items() if value and key != "path"}


Location = Path | Table


def absolute(data: str | os.PathLike[str]) -> Location:
    path = expanded(data).absolute()
    if not (isinstance(data, Table) and data.hints):
        return path
    return replace(data, path=path, images=data.images and expanded(data.images).absolute())


@dataclass
class Remarks:
    skipped: list[str] = field(default_factory=list)
    """Each names something that was left out, with the cause."""
    warnings: list[str] = field(default_factory=list)

    def log(self) -> None:
        log_warnings(self.warnings)
        warn_of_skipped(self.skipped)


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)


def warn_of_skipped(problems: Iterable[str]) -> None:
    log_warnings(f"skipped: {problem}" for problem in problems)
