"""Validation sets, and the versions that wait to be scored on them."""

from collections.abc import Iterable

from sqlalchemy import Connection, delete, func, insert, select, update

from fedfit_coordinator.store.tables import federations, validation_parts, version_states, versions
from fedfit_core.formats.validation_set import ValidationSet

Cells = list[tuple[int, int, int]]
"""Of a confusion matrix: a true class number, the predicted one, and how often."""


def replace(connection: Connection, federation_id: int, parts: Iterable[ValidationSet]) -> None:
    """Scores from another set would not compare, so they go with it."""
    own = validation_parts.c.federation_id == federation_id
    connection.execute(delete(validation_parts).where(own))
    forget_scores(connection, federation_id)
    for part in parts:
        row = {"federation_id": federation_id, "images": len(part.labels), "payload": part.encode()}
        connection.execute(insert(validation_parts), row)


def forget_scores(connection: Connection, federation_id: int) -> None:
    scored = update(versions).where(versions.c.federation_id == federation_id)
    connection.execute(scored.values(scores=None, confusion=None, scoring_until=None))


def confusions(
    connection: Connection, federation_id: int, number: int | None
) -> tuple[int, list[Cells]] | None:
    """A version's number, and its cells at each rung. By default the latest that has any."""
    query = select(versions.c.number, versions.c.confusion).where(
        versions.c.federation_id == federation_id, versions.c.confusion.is_not(None)
    )
    query = query if number is None else query.where(versions.c.number == number)
    row = connection.execute(query.order_by(versions.c.number.desc()).limit(1)).first()
    return (row.number, row.confusion) if row else None


def drop_old_confusions(connection: Connection, federation_id: int, before: int) -> None:
    """Of the versions that have lost their weights."""
    old = update(versions).where(
        versions.c.federation_id == federation_id,
        versions.c.number < before,
        versions.c.confusion.is_not(None),
        versions.c.id.not_in(select(version_states.c.version_id)),
    )
    connection.execute(old.values(confusion=None))


def set_count(connection: Connection, part_id: int, images: int) -> None:
    """Of its images, those that are scored."""
    part = update(validation_parts).where(validation_parts.c.id == part_id)
    connection.execute(part.values(images=images))


def part_ids(connection: Connection, federation_id: int) -> list[int]:
    query = select(validation_parts.c.id).where(validation_parts.c.federation_id == federation_id)
    return list(connection.scalars(query.order_by(validation_parts.c.id)))


def load_part(connection: Connection, part_id: int) -> bytes | None:
    query = select(validation_parts.c.payload).where(validation_parts.c.id == part_id)
    payload: bytes | None = connection.scalar(query)
    return payload


def count_images(connection: Connection, federation_id: int) -> int:
    query = select(func.sum(validation_parts.c.images))
    return connection.scalar(query.where(validation_parts.c.federation_id == federation_id)) or 0


def next_to_score(connection: Connection, now: float, after: int) -> tuple[int, int] | None:
    """A federation's id and a version's number: the newest that no replica is working on.

    Federations take turns, from the one after `after`.
    """
    query = select(versions.c.federation_id, versions.c.number).where(
        versions.c.id.in_(select(version_states.c.version_id)),
        versions.c.federation_id.in_(select(validation_parts.c.federation_id)),
        versions.c.confusion.is_(None),
        versions.c.number
        >= select(federations.c.network_from)
        .where(federations.c.id == versions.c.federation_id)
        .scalar_subquery(),
        func.coalesce(versions.c.scoring_until, 0) <= now,
    )
    turns = (versions.c.federation_id <= after, versions.c.federation_id)
    row = connection.execute(query.order_by(*turns, versions.c.id.desc()).limit(1)).first()
    return (row.federation_id, row.number) if row else None
