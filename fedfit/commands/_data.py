"""From the flags about data and classes to what the readers take."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from edge_sdk.data.location import Location, Table, log_warnings, split_in
from fedfit.commands._command import Command
from fedfit_core.model.signals import InputKind
from fedfit_core.support.errors import InputError
from fedfit_core.support.files import expanded

DATA = "A folder, a table of labels, a zip or an .npz"


class TableHints(Command):
    path_column: str | None = Field(None, description="In a table: a heading, or a number from 1")
    label_column: str | None = Field(None, description="In a table: a heading, or a number from 1")
    images: Path | None = Field(None, description="The folder that a table's paths start from")

    def locate(self, path: str | Path) -> Location:
        hints = self.given(TableHints)
        return Table(expanded(path), **hints) if any(hints.values()) else expanded(path)

    def locate_if_given(self, path: Path | None) -> Location | None:
        if path is None and any(self.given(TableHints).values()):
            raise InputError("--path-column, --label-column and --images need --data")
        return path and self.locate(path)

    def classes_from(self, given: Sequence[str], kind: InputKind) -> Sequence[str]:
        """A federation has at least two, so a single one can only mean data that has them."""
        if len(given) == 1:
            if not os.path.exists(data := self.locate(given[0])):  # noqa: PTH110
                raise InputError(
                    f"classes: give at least 2, or a folder; there is no folder {data}"
                )
            from edge_sdk.data.sources import classes_in

            given = classes_in(data, kind)
        if len(given) > 1 and all(map(split_in, given)):
            log_warnings(
                [f"{', '.join(given)} look like a data set's splits, and not like classes"]
            )
        return given
