"""From the flags about data and classes to what the readers take."""

import argparse
import os

from edge_sdk.data.folders import split_in
from edge_sdk.data.location import Location, Table, log_warnings
from fedfit_core.model.signals import InputKind
from fedfit_core.support.errors import InputError
from fedfit_core.support.files import expanded

TABLE_FLAGS = ("path_column", "label_column", "images")


def given_data(arguments: argparse.Namespace) -> Location:
    return with_hints(arguments.data, arguments)


def optional_data(arguments: argparse.Namespace) -> Location | None:
    if arguments.data is None and any(getattr(arguments, flag) for flag in TABLE_FLAGS):
        raise InputError("--path-column, --label-column and --images need --data")
    return arguments.data and given_data(arguments)


def with_hints(path: str | os.PathLike[str], arguments: argparse.Namespace) -> Location:
    hints = {flag: getattr(arguments, flag) for flag in TABLE_FLAGS}
    return Table(expanded(path), **hints) if any(hints.values()) else expanded(path)


def given_classes(given: list[str], arguments: argparse.Namespace, kind: InputKind) -> list[str]:
    """A federation has at least two, so a single one can only mean data that has them."""
    if len(given) == 1:
        if not os.path.exists(data := with_hints(given[0], arguments)):  # noqa: PTH110
            raise InputError(f"classes: give at least 2, or a folder; there is no folder {data}")
        from edge_sdk.data.class_names import classes_in

        given = classes_in(data, kind)
    if len(given) > 1 and all(map(split_in, given)):
        log_warnings([f"{', '.join(given)} look like a data set's splits, and not like classes"])
    return given
