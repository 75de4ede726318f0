"""Validation sets, and the versions that wait to be scored on them."""

from collections.abc import Iterable

from sqlalchemy import Connection, delete, func, insert, select, update

from fedfit_coordinator.store.tables import validation_parts, version_states, versions
from fedfit_core.formats.validation_set import ValidationSet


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
    connection.execute(scored.values(scores=None, scoring_until=None))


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
        versions.c.scores.is_(None),
        func.coalesce(versions.c.scoring_until, 0) <= now,
    )
    turns = (versions.c.federation_id <= after, versions.c.federation_id)
    row = connection.execute(query.order_by(*turns, versions.c.id.desc()).limit(1)).first()
    return (row.federation_id, row.number) if row else None
