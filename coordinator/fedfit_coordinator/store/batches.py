"""The batches that a frozen backbone's heads are solved from. Whoever changes them holds the
federation's lock."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    bindparam,
    delete,
    func,
    insert,
    select,
    update,
)

from fedfit_coordinator.store.records import Device
from fedfit_coordinator.store.tables import batch_means, batches, devices, federations
from fedfit_core.formats import wire
from fedfit_core.messages.batches import EARLIER, Members, Withdrawal, key_of
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.methods.batches import MEANS, SUMS, Batches, by_rung
from fedfit_core.model.tensors import Arrays, rung_tensor

INHERITED = -1
"""The label of the row that holds a head from second moments, in place of means."""
OUT_OF_RANGE = -1
"""What a batch is taken for if its features are far larger than the other devices'."""

_ROWS_AT_ONCE, _MOST_NAMED = 256, 4


class State(StrEnum):
    LIVE = "live"
    LEAVING = "leaving"
    """It has been withdrawn, and versions may still hold it."""
    GONE = "gone"
    """Only its members' tags stay, for a device whose state is restored from a backup."""


class Stored(NamedTuple):
    id: int
    device_id: int | None
    label: int
    images: int
    rung: int


@dataclass(frozen=True)
class Sender:
    """A device, or under secure aggregation a group."""

    federation_id: int
    device_id: int | None = None
    family: str | None = None
    group_id: int | None = None


_IS_LIVE = batches.c.state == State.LIVE
_IS_CURRENT = ~batches.c.is_retired
_IS_EARLIER = batches.c.key.startswith(EARLIER)
_IS_INHERITED = batches.c.label == INHERITED
_STORED = select(*batches.c[Stored._fields]).order_by(batches.c.id)
_CHANGE = update(batches).where(batches.c.id == bindparam("batch"))


def _of(federation_id: int) -> ColumnElement[bool]:
    return batches.c.federation_id == federation_id


def _of_family(device: Device, family: str) -> ColumnElement[bool]:
    is_own = (batches.c.family == family) | (batches.c.device_id == device.id)
    return _of(device.federation_id) & is_own & _IS_CURRENT


def add(
    connection: Connection, sender: Sender, new: Batches, members: Sequence[Members] = ()
) -> None:
    """Their labels are class numbers. One that is here already is not counted twice."""
    query = select(batches).where(_of(sender.federation_id), batches.c.family == sender.family)
    known = {row.key: row for row in connection.execute(query)} if members else {}
    for place, (label, count) in enumerate(zip(*new[:2], strict=True)):
        key = key_of(members[place]) if members else f"sum-{sender.group_id}-{place}"
        facts = vars(sender) | {"label": int(label), "images": int(count), "rung": min(new.means)}
        facts |= {"state": State.LIVE, "forgotten": []}
        if (row := known.get(key)) is None:
            facts |= {"key": key, "members": members[place] if members else []}
            batch_id = connection.execute(insert(batches).returning(batches.c.id), facts).scalar()
        elif (row.device_id or 0) <= (sender.device_id or 0):
            facts["rolled_back"] = row.rolled_back and row.state == State.LIVE
            connection.execute(_CHANGE, {"batch": (batch_id := row.id), **facts})
            connection.execute(delete(batch_means).where(batch_means.c.batch_id == row.id))
        else:
            continue
        means = {rung_tensor(rung, MEANS): rows[place] for rung, rows in new.means.items()}
        payload = wire.encode(wire.Payload().with_extras(means, SUMS))
        connection.execute(insert(batch_means), {"batch_id": batch_id, "payload": payload})


def candidates(connection: Connection, federation_id: int) -> list[Stored]:
    """Those that count, unless they contradict the others."""
    query = _STORED.outerjoin(devices).where(_of(federation_id), _IS_LIVE, ~batches.c.rolled_back)
    query = query.where(_IS_CURRENT, devices.c.is_set_aside.is_not(True))
    return [Stored(*row) for row in connection.execute(query)]


def among(connection: Connection, federation_id: int, ids: Collection[int]) -> list[Stored]:
    rows = connection.execute(_STORED.where(_of(federation_id), _IS_LIVE))
    return [Stored(*row) for row in rows if row.id in ids]


def payloads(connection: Connection, wanted: Collection[Stored]) -> dict[int, Arrays]:
    """By id, of those that still have one."""
    query = select(*batch_means.c["batch_id", "payload"])
    rows = connection.execute(query.where(batch_means.c.batch_id.in_([one.id for one in wanted])))
    return {batch_id: wire.decode(payload)[0].arrays for batch_id, payload in rows}


def read(
    connection: Connection, wanted: Collection[Stored]
) -> Iterator[tuple[list[Stored], Batches]]:
    """A few of one rung at a time. Raises `LookupError` if one has gone or been replaced."""
    for rung in {one.rung for one in wanted}:
        left = iter(sorted((one for one in wanted if one.rung == rung), key=lambda one: one.id))
        while part := list(islice(left, _ROWS_AT_ONCE)):
            found = payloads(connection, part)
            rows = [by_rung(found[one.id], MEANS) for one in part]
            if any(min(row) != rung for row in rows):
                raise LookupError
            labels, counts = np.array([(one.label, one.images) for one in part]).T
            means = {at: np.stack([row[at] for row in rows]) for at in rows[0]}
            yield part, Batches(labels, counts, means)


def of_device(connection: Connection, device_id: int) -> Sequence[Row[Any]]:
    """What a device may be told of its own."""
    query = select(*batches.c[(*Stored._fields, "state", "counts", "rolled_back", "taken_for")])
    query = query.where(batches.c.device_id == device_id, _IS_CURRENT)
    return connection.execute(query.order_by("id")).all()


def of_family(connection: Connection, device: Device, family: str) -> Sequence[Row[Any]]:
    return connection.execute(select(batches).where(_of_family(device, family))).all()


def claim(connection: Connection, device: Device, family: str, keys: Collection[str]) -> None:
    """Only from earlier devices, or two copies would take a batch from each other for ever."""
    wanted = _of_family(device, family) & batches.c.key.in_(keys)
    _change(connection, wanted & (batches.c.device_id < device.id), device_id=device.id)


def withdraw(
    connection: Connection, device: Device, family: str, withdrawals: Sequence[Withdrawal]
) -> None:
    forgotten = {one.key: one.forgotten for one in withdrawals}
    own = _of_family(device, family) & (func.coalesce(batches.c.device_id, 0) <= device.id)
    for row in connection.execute(select(batches).where(own, batches.c.key.in_(forgotten))).all():
        # The members of an earlier update are not known here.
        tags = set(forgotten[row.key])
        tags &= {tag for copies in row.members for tag in copies} or tags
        facts = {"forgotten": sorted(tags.union(row.forgotten)), "device_id": device.id}
        connection.execute(_CHANGE, {"batch": row.id, "state": State.LEAVING, **facts})


def withdraw_all(connection: Connection, device_id: int) -> None:
    """With those of its family that `recall` has left without a device."""
    is_own = batches.c.device_id == device_id
    families = connection.scalars(select(batches.c.family).where(is_own).distinct()).all()
    is_recalled = batches.c.family.in_(families) & batches.c.device_id.is_(None)
    _change(connection, is_own | is_recalled, state=State.LEAVING)


def retire(connection: Connection, federation_id: int, *, were_on_trial: bool) -> None:
    """Of all that are retired, only those of the version that serves go on counting."""
    _change(connection, _of(federation_id) & (batches.c.is_retired != were_on_trial), counts=False)
    _change(connection, _of(federation_id), is_retired=True)


def has_retired(connection: Connection, device_id: int) -> bool:
    return connection.scalar(select(batches.c.id).where(_retired(device_id)).limit(1)) is not None


def withdraw_retired(connection: Connection, device_id: int) -> None:
    """All of them, as a device's tags change with the network's input."""
    _change(connection, _retired(device_id), state=State.LEAVING)


def _retired(device_id: int) -> ColumnElement[bool]:
    return (batches.c.device_id == device_id) & batches.c.is_retired & _IS_LIVE


def by_class(
    connection: Connection, federation_id: int, is_retired: bool = False
) -> dict[int, tuple[int, int]]:
    """The images and the devices in the latest version, or else in the one that serves."""
    senders = func.count(batches.c.device_id.distinct())
    query = select(batches.c.label, func.sum(batches.c.images), senders).group_by(batches.c.label)
    query = query.where(_of(federation_id), _IS_LIVE, batches.c.is_retired == is_retired)
    rows = connection.execute(query.where(batches.c.counts))
    return {label: (images, count) for label, images, count in rows}


def history(connection: Connection) -> Sequence[Row[Any]]:
    """In any federation: which samples have been sent together, and which have been forgotten."""
    facts = batches.c["family", "key", "label", "images", "rung", "members", "forgotten", "state"]
    query = select(federations.c.public_id, *facts).join_from(batches, federations)
    return connection.execute(query.where(batches.c.family.is_not(None))).all()


def recall(
    connection: Connection, federation_id: int, rows: Collection[Row[Any]], *, drops_others: bool
) -> None:
    """Bring a restored backup up to that `history`, in case a state folder is restored too.

    With `drops_others`, only what is live in the history stays so.
    """
    query = select(*batches.c["id", "family", "key"]).where(_of(federation_id))
    known = {(family, key): id_ for id_, family, key in connection.execute(query) if family}
    for row in rows:
        if (id_ := known.pop((row.family, row.key), None)) is None:
            facts = row._asdict() | {"federation_id": federation_id, "state": State.GONE}
            del facts["public_id"]
            connection.execute(insert(batches), facts)
        elif row.forgotten or (drops_others and row.state != State.LIVE):
            _change(connection, batches.c.id == id_, state=State.LEAVING, forgotten=row.forgotten)
    if drops_others:
        _each(
            connection, {one: {"state": State.LEAVING, "device_id": None} for one in known.values()}
        )


def replace_earlier(connection: Connection, device_id: int) -> None:
    """Its batches are of the same samples, so versions may keep what these taught."""
    _drop(connection, (batches.c.device_id == device_id) & _IS_EARLIER & _IS_LIVE & _IS_CURRENT)


def drop_classes(connection: Connection, federation_id: int, kept: Collection[int]) -> None:
    """Earlier versions keep them. If a class comes back, its devices send them again."""
    _drop(connection, _of(federation_id) & _IS_LIVE & batches.c.label.not_in([*kept, INHERITED]))


def roll_back(connection: Connection, federation_id: int, ids: Collection[int]) -> None:
    """Only these count from now on, with those that come later."""
    rows = connection.execute(select(*batches.c["id", "rolled_back"]).where(_of(federation_id)))
    _each(connection, {id_: {"rolled_back": not is_} for id_, is_ in rows if is_ == (id_ in ids)})


def record_verdicts(
    connection: Connection, federation_id: int, ids: Collection[int], taken_for: Mapping[int, int]
) -> None:
    query = select(*batches.c["id", "counts", "taken_for"]).where(_of(federation_id), _IS_CURRENT)
    changes = {}
    for id_, *before in connection.execute(query):
        if before != [id_ in ids, taken_for.get(id_)]:
            changes[id_] = {"counts": id_ in ids, "taken_for": taken_for.get(id_)}
    _each(connection, changes)


def leaving(connection: Connection, federation_id: int) -> dict[int, bool]:
    """By id, each with whether an inherited head has learnt from it."""
    query = select(batches.c.id, _IS_EARLIER).where(_of(federation_id))
    return dict(connection.execute(query.where(batches.c.state == State.LEAVING)).all())


def finish_leaving(connection: Connection, federation_id: int, *, and_inherited: bool) -> None:
    """An erased device's rows go altogether."""
    is_leaving = _of(federation_id) & (batches.c.state == State.LEAVING)
    connection.execute(delete(batches).where(is_leaving, batches.c.device_id.is_(None)))
    _drop(connection, is_leaving | (_of(federation_id) & _IS_INHERITED & and_inherited))


def has_earlier(connection: Connection, federation_id: int) -> bool:
    query = select(batches.c.id).where(_of(federation_id), _IS_EARLIER, _IS_LIVE, _IS_CURRENT)
    return connection.scalar(query.limit(1)) is not None


def contradictions(
    connection: Connection, spec: FederationSpec, device_ids: Collection[int]
) -> dict[int, str]:
    """A sentence for each of these devices whose labels contradict the others'."""
    query = select(*batches.c["device_id", "label", "taken_for"]).distinct().order_by("label")
    query = query.where(batches.c.device_id.in_(device_ids), batches.c.taken_for.is_not(None))
    roster, found = spec.class_index.roster, dict[int, list[str]]()
    for device_id, label, rival in connection.execute(query.where(_IS_LIVE, _IS_CURRENT)):
        like = f"looks like the other devices' {roster[rival].name!r}"
        cause = "is far out of range" if rival == OUT_OF_RANGE else like
        found.setdefault(device_id, []).append(f"its {roster[label].name!r} {cause}")
    for causes in found.values():
        if more := causes[_MOST_NAMED:]:
            causes[_MOST_NAMED:] = [f"and {len(more)} more"]
    return {id_: f"some labels are set aside: {', '.join(own)}" for id_, own in found.items()}


def _drop(connection: Connection, which: ColumnElement[bool]) -> None:
    own = select(batches.c.id).where(which)
    connection.execute(delete(batch_means).where(batch_means.c.batch_id.in_(own)))
    _change(connection, which, state=State.GONE)


def _change(connection: Connection, which: ColumnElement[bool], **values: Any) -> None:
    connection.execute(update(batches).where(which).values(values))


def _each(connection: Connection, changes: Mapping[int, Mapping[str, Any]]) -> None:
    if changes:
        connection.execute(_CHANGE, [{"batch": id_, **one} for id_, one in changes.items()])
