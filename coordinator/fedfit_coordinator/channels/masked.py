"""Secure aggregation: an upload holds only public keys, and a group's sum stands in for updates.

A sealed round goes through phases. Each ends under the federation's lock, and is durable before
any device learns of it.
"""

import logging
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

from sqlalchemy import Connection

from fedfit_coordinator.channels import group_sums
from fedfit_coordinator.channels.plain import BoundsFor, Channel, Collected
from fedfit_coordinator.store import (
    batches,
    devices,
    entries,
    federations,
    groups,
    leases,
    rounds,
    updates,
)
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.operations import Clock, Operations
from fedfit_coordinator.store.records import (
    Arrival,
    Device,
    Federation,
    Group,
    Lease,
    Member,
    Round,
    RoundState,
    Update,
)
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.groups import FEWEST_HOLDERS, GroupPlan, GroupView, Phase
from fedfit_core.messages.protocol import GRACE_SECONDS, Learner, UpdateReport
from fedfit_core.methods import settings_of
from fedfit_core.privacy.mask_layout import GroupSum, MaskLayout
from fedfit_core.privacy.masking import unmasked_sums
from fedfit_core.support.errors import FormatError, Refusal, RefusedError
from fedfit_core.support.wording import amount

logger = logging.getLogger(__name__)


class MaskedChannel(Channel):
    """No single update is there to be bounded, replaced or taken out again."""

    mixes_learners = False

    def shows_tensors(self, payload: Payload, report: UpdateReport) -> bool:
        if payload.arrays or not report.keys:
            raise FormatError("under secure aggregation, it holds public keys and no tensor")
        return False

    def add(self, connection: Connection, update_id: int, arrival: Arrival) -> None:
        if (report := arrival.checked.report).keys and not report.repeats:
            groups.add_member(connection, update_id, report.keys)
            if report.entry and report.family:
                federation_id = arrival.device.federation_id
                entries.add(connection, federation_id, report.family, report.entry, update_id)

    def is_opening(self, connection: Connection, round_: Round) -> bool:
        phases = {one.phase for one in groups.in_round(connection, round_.id)}
        return self._keeps_sums and not phases.isdisjoint((Phase.UNMASK, Phase.COUNTED))

    def caution(self, connection: Connection, federation: Federation) -> str | None:
        if not self._keeps_sums:
            return None
        lost, relabelled = entries.devices_missing(connection, federation.id)
        causes = {
            "were in a masked sum that a restore, a rollback or a failed group has lost": lost,
            "have changed class since they were sent": relabelled,
        }
        found = [f"photos of {amount(n, 'device')} {cause}" for cause, n in causes.items() if n]
        if not found:
            return None
        teachers = "Devices that have not sent yet" if self._spec.privacy.epsilon else "New photos"
        return (
            f"{', and '.join(found)}. Sending them again could expose them. Each device tells its "
            f"app which classes those are. {teachers} can teach them"
        )

    @property
    def _keeps_sums(self) -> bool:
        return settings_of(self._spec).has_frozen_backbone

    def leave(self, connection: Connection, round_: Round, lease: Lease) -> None:
        """It has given up the update that it announced."""
        if (member := groups.member_for(connection, lease.id)) and member.group_id:
            groups.mark_left(connection, member)
        elif member:
            _drop_members(connection, round_.id, [member], "it left")
            if not groups.in_round(connection, round_.id):
                rounds.move(connection, round_.id, RoundState.SEALED, RoundState.OPEN)

    def remove_device(self, connection: Connection, federation: Federation, now: float) -> None:
        round_ = rounds.current(connection, federation)
        if round_ and groups.in_round(connection, round_.id):
            rounds.begin_again(connection, federation, "an admin revoked one of its group", now)

    def change_classes(self, connection: Connection, federation: Federation, now: float) -> None:
        if (round_ := rounds.current(connection, federation)) and self.is_opening(
            connection, round_
        ):
            message = "devices are opening a masked sum, which would be lost: try again in a moment"
            raise RefusedError(Refusal.CONFLICT, message)
        rounds.begin_again(connection, federation, "an admin changed the classes", now)

    def move_deadlines(
        self, connection: Connection, round_: Round, moved: Callable[[float], float]
    ) -> None:
        for group in groups.in_round(connection, round_.id):
            groups.change(connection, group, deadline_at=moved(group.deadline_at))

    def step(self, connection: Connection, round_: Round) -> int:
        return _group_step(connection, round_)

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

    def kept_digest(self, connection: Connection, device: Device) -> None:
        """Its entries say that instead."""

    def mean_loss(self, connection: Connection, round_: Round) -> float | None:
        return groups.mean_loss(connection, round_.id)

    def drop_payloads(self, connection: Connection, round_: Round) -> None:
        groups.remove_in(connection, round_.id)

    def _sums(self, connection: Connection, ids: list[int], learner: Learner) -> Collected:
        def by_rung() -> Iterator[tuple[int, Update]]:
            for group_id in ids:
                yield from group_sums.as_updates(
                    self._spec, learner, *groups.total(connection, group_id)
                )

        rungs = [rung for rung, _ in by_rung()]
        return Collected(lambda _: (update for _, update in by_rung()), rungs)


class Groups(Operations):
    def view(self, device: Device, task_id: int) -> tuple[GroupView, int, int]:
        """With the federation's version and its `group_step`, to wait for a change of either."""
        with self._reading(device.federation_id) as (connection, federation):
            view = _view(connection, federation, device, task_id)
            round_ = rounds.current(connection, federation)
            return view, federation.version, _group_step(connection, round_) if round_ else 0

    def answer(self, device: Device, task_id: int, phase: Phase, data: bytes) -> None:
        """One that comes twice, or after its phase, changes nothing."""
        now = self._clock()
        with self._database.write_together(lambda: None) as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            devices.record_contact(connection, device, now, expected_until=now + GRACE_SECONDS)
            member = groups.member_for(connection, task_id)
            if not (member and member.device_id == device.id and member.group_id):
                return
            group = groups.find(connection, member.group_id)
            if group and group.phase == phase and _owes_answer(connection, group, member):
                size = _shells(federation, group).answer_bytes(phase, member.place, group.sharers)
                if len(data) != size:
                    raise RefusedError(Refusal.INVALID, f"this phase takes {size} bytes")
                groups.add_answer(connection, member, phase, data)

    def advance(self, round_: Round) -> bool:
        """As far as it can go now. True once the round can be published."""
        with self._reading(round_.federation_id) as (connection, federation):
            found = groups.in_round(connection, round_.id)
            at_work = [one for one in found if Phase(one.phase).needs_answer]
            due = [one for one in at_work if self._is_due(connection, federation, one)]
            sums = {one.id: _unmask(connection, federation, one) for one in due}
        if at_work and not due:
            return False
        with self._changing(federation.id) as (connection, federation, now):
            # Another replica, or an admin, may have been quicker.
            is_same = groups.in_round(connection, round_.id) == found
            if not is_same or rounds.get(connection, round_.id).state != RoundState.SEALED:
                return False
            if not found:
                return self._form(connection, federation, round_)
            for group in due:
                self._end_phase(connection, federation, group, sums[group.id])
            phases = {one.phase for one in groups.in_round(connection, round_.id)}
            if phases == {Phase.DROPPED}:
                rounds.begin_again(connection, federation, "its group failed", now)
            return Phase.COUNTED in phases and phases <= {Phase.COUNTED, Phase.DROPPED}

    def _form(self, connection: Connection, federation: Federation, round_: Round) -> bool:
        spec, policy, now = federation.spec, federation.policy, self._clock()
        ready = groups.members_in(connection, round_.id)
        _drop_members(
            connection, round_.id, [one for one in ready if not one.is_there(now)], "it left"
        )
        if len(ready := [one for one in ready if one.is_there(now)]) < FEWEST_HOLDERS:
            if len(updates.ids_in(connection, round_.id)) < policy.quorum:
                rounds.move(connection, round_.id, RoundState.SEALED, RoundState.OPEN)
                return False
            # The others said that they have nothing new.
            _drop_members(
                connection, round_.id, ready, f"fewer than {FEWEST_HOLDERS} had anything to add"
            )
            return True
        is_sums = settings_of(spec).learner_for(round_.number, policy.rounds) == Learner.STATISTICS
        largest = groups.last_largest(connection, federation.id)
        for members in group_sums.partition(spec, ready, is_sums):
            groups.add(
                connection,
                members,
                round_id=round_.id,
                plan=group_sums.plan_for(spec, policy, members, is_sums, largest).model_dump_json(),
                deadline_at=now + policy.deadline_seconds,
                class_numbers=spec.class_index.numbers,
            )
        return False

    def _is_due(self, connection: Connection, federation: Federation, group: Group) -> bool:
        answered, now = groups.answered(connection, group, group.phase), self._clock()
        if group.phase == Phase.UNMASK and len(answered) >= _shells(federation, group).threshold:
            return True
        awaited = (one for one in groups.members_of(connection, group) if _is_asked(group, one))
        return now >= group.deadline_at or not any(
            one.is_there(now) and one.place not in answered for one in awaited
        )

    def _end_phase(
        self, connection: Connection, federation: Federation, group: Group, total: GroupSum | str
    ) -> None:
        answered = list(groups.answered(connection, group, group.phase))
        members, shells = groups.members_of(connection, group), _shells(federation, group)
        if group.phase != Phase.UNMASK and len(answered) >= shells.threshold:
            deadline_at = self._clock() + federation.policy.deadline_seconds
            if group.phase == Phase.SHARE:
                moved = {"phase": Phase.UPLOAD, "sharers": answered}
            else:
                moved = {"phase": Phase.UNMASK, "survivors": answered}
                inside = [one.update_id for one in members if one.place in answered]
                entries.expose(connection, group.id, inside)
            groups.change(connection, group, deadline_at=deadline_at, **moved)
            return
        groups.remove_members(connection, group)
        if isinstance(total, str):
            logger.warning(
                "%s: a group of %d is discarded: %s", federation.name, len(members), total
            )
            _drop_members(connection, group.round_id, members, f"its group was discarded: {total}")
            groups.change(connection, group, phase=Phase.DROPPED, plan="")
            return
        absent = [one for one in members if one.place not in group.survivors]
        _drop_members(connection, group.round_id, absent, "its masked update did not come in time")
        spec = federation.spec
        if are_kept := settings_of(spec).has_frozen_backbone and not spec.privacy.epsilon:
            new = group_sums.batches_in(total).numbered(spec.class_index.numbers)
            batches.add(connection, batches.Sender(federation.id, group_id=group.id), new)
        groups.change(
            connection,
            group,
            phase=Phase.COUNTED,
            plan="",
            total=None if are_kept else group_sums.encode_total(total),
            largest=group_sums.largest_changes(total),
            loss=None if federation.spec.privacy.epsilon else total.loss,
        )


def _group_step(connection: Connection, round_: Round) -> int:
    phases = [one.phase for one in groups.in_round(connection, round_.id)]
    return zlib.crc32(" ".join((str(round_.id), *phases)).encode())


def _view(
    connection: Connection, federation: Federation, device: Device, task_id: int
) -> GroupView:
    """An update's fate is told only once its round is published, as it could change until then."""
    lease = leases.find(connection, device.id, task_id)
    if lease is None or updates.digest_for_lease(connection, task_id) is None:
        return GroupView(phase=Phase.DROPPED, detail=(lease and lease.refusal) or "it is not here")
    if rounds.get(connection, lease.round_id).state == RoundState.CLOSED:
        return GroupView(phase=Phase.COUNTED)
    member = groups.member_for(connection, task_id)
    group = groups.find(connection, member.group_id) if member and member.group_id else None
    if not (member and group and _owes_answer(connection, group, member)):
        return GroupView(phase=Phase.WAITING)
    shells, shares = _shells(federation, group), []
    if group.phase == Phase.UNMASK:
        own = slice(member.place * shells.share_bytes, (member.place + 1) * shells.share_bytes)
        sent = groups.read_answers(connection, group, Phase.SHARE, group.sharers)
        shares = [data[own].hex() for _, data in sent]
    return GroupView(
        phase=Phase(group.phase),
        plan=shells.plan,
        sharers=tuple(group.sharers),
        survivors=tuple(group.survivors),
        shares=tuple(shares),
    )


def _unmask(connection: Connection, federation: Federation, group: Group) -> GroupSum | str:
    """The sum, or why there is none."""
    shells = _shells(federation, group)
    revealed = dict(groups.read_answers(connection, group, Phase.UNMASK, group.survivors))
    if len(revealed) < shells.threshold:
        return f"fewer than {shells.threshold} of its devices stayed"
    uploads = groups.read_answers(connection, group, Phase.UPLOAD, group.survivors)
    try:
        sums = unmasked_sums(shells, group.sharers, group.survivors, uploads, revealed)
        return shells.decode(sums, group.survivors)
    except FormatError as error:
        return str(error)


def _is_asked(group: Group, member: Member) -> bool:
    asked = group.survivors if group.phase == Phase.UNMASK else group.sharers
    return group.phase == Phase.SHARE or member.place in asked


def _owes_answer(connection: Connection, group: Group, member: Member) -> bool:
    answered = groups.answered(connection, group, group.phase)
    return _is_asked(group, member) and member.place not in answered


def _drop_members(
    connection: Connection, round_id: int, members: Iterable[Member], reason: str
) -> None:
    for member in members:
        leases.refuse(connection, updates.remove(connection, round_id, member.device_id), reason)


def _shells(federation: Federation, group: Group) -> MaskLayout:
    return MaskLayout(federation.spec, _parse_plan(group.plan))


@lru_cache(maxsize=64)
def _parse_plan(text: str) -> GroupPlan:
    return GroupPlan.model_validate_json(text)
