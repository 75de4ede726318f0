"""Rounds and their tasks, as admins see them."""

from dataclasses import asdict

from sqlalchemy import Connection, case, func, select

from fedfit_coordinator.store import updates as update_store
from fedfit_coordinator.store.leases import at_work
from fedfit_coordinator.store.paging import Window, read_page
from fedfit_coordinator.store.records import LeaseState, Round, RoundState
from fedfit_coordinator.store.tables import devices, leases, rounds, updates
from fedfit_core.messages.admin import Page, RoundStatus, Straggler, TaskState, TaskStatus

_STRAGGLERS = 4


def statuses(connection: Connection, found: list[Round]) -> list[RoundStatus]:
    """Of rounds of one federation."""
    if not found:
        return []
    query = select(rounds.c.number, func.count()).join(leases).group_by(rounds.c.number)
    query = query.where(
        rounds.c.federation_id == found[0].federation_id,
        rounds.c.number.in_([round_.number for round_ in found]),
        leases.c.refusal.is_not(None),
    )
    refused = dict(connection.execute(query).all())

    def status(round_: Round) -> RoundStatus:
        fields = asdict(round_) | {"refused": refused.get(round_.number, 0)}
        if round_.state != RoundState.CLOSED:
            fields |= update_store.totals(connection, round_.id)._asdict()
        return RoundStatus.model_validate(fields)

    return [status(round_) for round_ in found]


def stragglers(connection: Connection, federation_id: int, now: float) -> list[Straggler]:
    query = select(leases.c.device_id, leases.c.granted_at).join(rounds)
    query = query.where(at_work(now), rounds.c.federation_id == federation_id)
    oldest = query.order_by(leases.c.granted_at).limit(_STRAGGLERS).subquery()
    rows = connection.execute(
        select(oldest, devices.c.name).join(devices).order_by(oldest.c.granted_at)
    )
    return [Straggler(device_id=id_, device=name, seconds=now - since) for id_, since, name in rows]


def round_page(connection: Connection, federation_id: int, window: Window) -> Page[RoundStatus]:
    query = select(rounds).where(
        rounds.c.federation_id == federation_id, rounds.c.state != RoundState.VOID
    )
    page = read_page(
        connection, query, rounds.c.number, window, lambda row: Round(*row), newest_first=True
    )
    return Page(items=statuses(connection, page.items), next=page.next)


def task_page(
    connection: Connection,
    federation_id: int,
    number: int,
    now: float,
    only: TaskState | None,
    window: Window,
) -> Page[TaskStatus]:
    state = case(
        (leases.c.state == LeaseState.DONE, "accepted"),
        (leases.c.state != LeaseState.WORKING, leases.c.state),
        (at_work(now), "training"),
        else_="expired",
    )
    query = (
        select(
            *(leases.c[name] for name in ("id", "device_id", "rung", "granted_at")),
            *(updates.c[name] for name in ("staleness", "images", "loss", "seconds")),
            updates.c.download_bytes,
            updates.c.size_bytes.label("upload_bytes"),
            devices.c.name.label("device"),
            state.label("state"),
            leases.c.refusal.label("reason"),
        )
        .select_from(leases.join(rounds).join(devices))
        .outerjoin(updates, updates.c.lease_id == leases.c.id)
        .where(rounds.c.federation_id == federation_id, rounds.c.number == number)
    )
    if only:
        query = query.where(leases.c.refusal.is_not(None) if only == "refused" else state == only)
    return read_page(
        connection,
        query,
        leases.c.id,
        window,
        lambda row: TaskStatus.model_validate(row._asdict()),
    )
