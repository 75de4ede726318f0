"""The log of what admins did. An entry is written in its action's own transaction."""

from typing import NamedTuple

from pydantic import JsonValue
from sqlalchemy import Connection, insert, select

from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.tables import audit_entries
from fedfit_core.messages.admin import AuditEntry, Page


class Actor(NamedTuple):
    name: str
    request_id: str | None = None
    role: str = "admin"


def record(
    connection: Connection,
    by: Actor,
    now: float,
    action: str,
    federation: str | None,
    /,
    **detail: JsonValue,
) -> None:
    who = {"actor": by.name, "request_id": by.request_id}
    what = {"action": action, "federation": federation, "detail": detail}
    connection.execute(insert(audit_entries).values(at=now, **who, **what))


def page(connection: Connection, federation: str | None, window: Window) -> Page[AuditEntry]:
    query = select(audit_entries)
    return read_page(
        connection,
        query.where(audit_entries.c.federation == federation) if federation else query,
        audit_entries.c.id,
        window,
        lambda row: AuditEntry.model_validate(row._asdict()),
        newest_first=True,
    )
