"""Secure aggregation: an upload holds only public keys, and a group's sum stands in for updates."""

from collections.abc import Callable, Iterator

from sqlalchemy import Connection

from fedfit_coordinator.channels.group_sums import as_updates
from fedfit_coordinator.channels.groups import Groups, drop_members, group_step
from fedfit_coordinator.channels.plain import BoundsFor, Channel, Collected
from fedfit_coordinator.operations import Clock
from fedfit_coordinator.store import groups, rounds, updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.live_round import begin_round_again, current_round
from fedfit_coordinator.store.records import Device, Federation, Lease, Round, RoundState, Update
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.protocol import Learner, UpdateReport
from fedfit_core.support.errors import FormatError


class MaskedChannel(Channel):
    """No single update is there to be bounded, replaced or taken out again."""

    mixes_learners = False

    def shows_tensors(self, payload: Payload, report: UpdateReport) -> bool:
        if payload.arrays or not report.keys:
            raise FormatError("under secure aggregation, it holds public keys and no tensor")
        return False

    def add(self, connection: Connection, update_id: int, report: UpdateReport) -> None:
        if report.keys and not report.repeats:
            groups.add_member(connection, update_id, report.keys)

    def leave(self, connection: Connection, round_: Round, lease: Lease) -> None:
        """It has given up the update that it announced."""
        if (member := groups.member_for(connection, lease.id)) and member.group_id:
            groups.mark_left(connection, member)
        elif member:
            drop_members(connection, round_.id, [member], "it left")
            if not groups.in_round(connection, round_.id):
                rounds.move(connection, round_.id, RoundState.SEALED, RoundState.OPEN)

    def remove_device(self, connection: Connection, federation: Federation, now: float) -> None:
        if (round_ := current_round(connection, federation)) and groups.in_round(
            connection, round_.id
        ):
            begin_round_again(connection, federation, "an admin revoked one of its group", now)

    def change_classes(self, connection: Connection, federation: Federation, now: float) -> None:
        begin_round_again(connection, federation, "an admin changed the classes", now)

    def move_deadlines(
        self, connection: Connection, round_: Round, moved: Callable[[float], float]
    ) -> None:
        for group in groups.in_round(connection, round_.id):
            groups.change(connection, group, deadline_at=moved(group.deadline_at))

    def step(self, connection: Connection, round_: Round) -> int:
        return group_step(connection, round_)

    def advance(self, database: Database, clock: Clock, round_: Round) -> bool:
        return Groups(database, clock).advance(round_)

    def collect(
        self, connection: Connection, round_: Round, learner: Learner, bounds_for: BoundsFor
    ) -> Collected:
        ids = groups.summed(connection, round_.federation_id, round_.id)
        return self._sums(connection, ids, learner)

    def collect_kept(
        self, connection: Connection, federation: Federation, bounds_for: BoundsFor
    ) -> Collected:
        """Every sum so far. A device puts each image into only one of them."""
        return self._sums(connection, groups.summed(connection, federation.id), Learner.STATISTICS)

    def kept_digest(self, connection: Connection, device: Device) -> str | None:
        return updates.last_counted_digest(connection, device.id)

    def can_repeat(self, digest: str, kept_digest: str | None) -> bool:
        """All of a device's updates still count, and not only its last."""
        return kept_digest is not None

    def mean_loss(self, connection: Connection, round_: Round) -> float | None:
        return groups.mean_loss(connection, round_.id)

    def drop_payloads(self, connection: Connection, round_: Round) -> None:
        groups.remove_in(connection, round_.id)

    def _sums(self, connection: Connection, ids: list[int], learner: Learner) -> Collected:
        def by_rung() -> Iterator[tuple[int, Update]]:
            for group_id in ids:
                yield from as_updates(self._spec, learner, *groups.total(connection, group_id))

        rungs = [rung for rung, _ in by_rung()]
        return Collected(lambda _: (update for _, update in by_rung()), rungs)
