"""Sums of what devices report after personalising, for each version and size."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, insert, select, update

from fedfit_coordinator.store.tables import reports
from fedfit_core.messages.protocol import ModelReport


class Sums(NamedTuple):
    devices: int = 0
    images_before: int = 0
    correct_before: float = 0
    images_after: int = 0
    correct_after: float = 0


_KEYS = ("federation_id", "version", "rung")
_ADD_TO = (
    update(reports)
    .where(*(reports.c[key] == bindparam(f"_{key}") for key in _KEYS))
    .values({key: reports.c[key] + bindparam(f"_{key}") for key in Sums._fields})
)


def add(connection: Connection, federation_id: int, report: ModelReport) -> None:
    """The caller holds the federation's lock."""
    images, before, after = report.hold_out_images, report.accuracy_before, report.accuracy_after
    sums = Sums(
        devices=1,
        images_before=0 if before is None else images,
        correct_before=images * (before or 0),
        images_after=0 if after is None else images,
        correct_after=images * (after or 0),
    )
    row = {"federation_id": federation_id, "version": report.version, "rung": report.rung}
    row |= sums._asdict()
    if not connection.execute(_ADD_TO, {f"_{key}": value for key, value in row.items()}).rowcount:
        connection.execute(insert(reports), row)


def by_version_and_rung(
    connection: Connection, federation_id: int, versions: Collection[int]
) -> dict[int, dict[int, Sums]]:
    query = select(reports.c.version, reports.c.rung, *(reports.c[key] for key in Sums._fields))
    query = query.where(reports.c.federation_id == federation_id, reports.c.version.in_(versions))
    found = defaultdict[int, dict[int, Sums]](dict)
    for version, rung, *sums in connection.execute(query):
        found[version][rung] = Sums(*sums)
    return found
