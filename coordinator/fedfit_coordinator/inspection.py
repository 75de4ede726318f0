"""What admins can read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from fedfit_coordinator.statuses import read_status, read_summary, version_statuses
from fedfit_coordinator.store import (
    audit,
    channel_use,
    device_listings,
    federations,
    round_listings,
    rounds,
    tokens,
    versions,
)
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.device_listings import DeviceFilter
from fedfit_coordinator.store.federations import Federation
from fedfit_coordinator.store.paging import Window
from fedfit_core.admin import (
    AuditEntry,
    ChannelUse,
    DeviceStatus,
    FederationStatus,
    FederationSummary,
    Holding,
    Page,
    RoundStatus,
    TaskState,
    TaskStatus,
    TokenStatus,
    VersionStatus,
)
from fedfit_core.errors import Refusal, RefusedError


class Inspection:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def federations(self, window: Window) -> Page[FederationSummary]:
        with self._database.read() as connection:
            page = federations.page(connection, window)
            return Page(items=[read_summary(connection, f) for f in page.items], next=page.next)

    def statuses(self, window: Window) -> list[FederationStatus]:
        with self._database.read() as connection:
            found = federations.page(connection, window).items
            return [read_status(connection, federation, self._clock()) for federation in found]

    def status(self, name: str) -> FederationStatus:
        with self._reading(name) as (connection, federation):
            return read_status(connection, federation, self._clock())

    def devices(self, name: str, only: DeviceFilter, window: Window) -> Page[DeviceStatus]:
        with self._reading(name) as (connection, federation):
            return device_listings.page(connection, federation, self._clock(), only, window)

    def device(self, name: str, device_id: int) -> DeviceStatus:
        with self._reading(name) as (connection, federation):
            return device_listings.one(connection, federation, self._clock(), device_id)

    def rounds(self, name: str, window: Window) -> Page[RoundStatus]:
        with self._reading(name) as (connection, federation):
            return round_listings.round_page(connection, federation.id, window)

    def tasks(
        self, name: str, number: int, state: TaskState | None, window: Window
    ) -> Page[TaskStatus]:
        with self._reading(name) as (connection, federation):
            now = self._clock()
            page = round_listings.task_page(connection, federation.id, number, now, state, window)
            if not (page.items or rounds.find(connection, federation.id, number)):
                raise RefusedError(Refusal.NOT_FOUND, f"{name!r} has no round {number}")
            return page

    def versions(self, name: str, window: Window, *, kept: bool = False) -> Page[VersionStatus]:
        with self._reading(name) as (connection, federation):
            page = versions.page(connection, federation.id, window, kept=kept)
            return Page(items=version_statuses(connection, federation, page.items), next=page.next)

    def version(self, name: str, number: int) -> VersionStatus:
        with self._reading(name) as (connection, federation):
            found = versions.get(connection, federation.id, number)
            return version_statuses(connection, federation, [found])[0]

    def channel_use(self, name: str) -> ChannelUse:
        with self._reading(name) as (connection, federation):
            counts = channel_use.load(connection, federation.id, federation.spec.layout.widths)
        return ChannelUse(updates={group: own.tolist() for group, own in counts.items()})

    def holdings(self, name: str, only: DeviceFilter, window: Window) -> Page[Holding]:
        with self._reading(name) as (connection, federation):
            return device_listings.holdings(connection, federation, self._clock(), only, window)

    def tokens(self, window: Window) -> Page[TokenStatus]:
        with self._database.read() as connection:
            return tokens.page(connection, window)

    def audit_log(self, federation: str | None, window: Window) -> Page[AuditEntry]:
        with self._database.read() as connection:
            return audit.page(connection, federation, window)

    def check_database(self) -> None:
        with self._database.read() as connection:
            federations.page(connection, Window(limit=1))

    @contextmanager
    def _reading(self, name: str) -> Iterator[tuple[Connection, Federation]]:
        with self._database.read() as connection:
            yield connection, federations.named(connection, name)
