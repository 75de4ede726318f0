"""What the engine asks of a channel. The defaults collect updates that come in the clear."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from fedfit_coordinator.aggregation import Bounds
from fedfit_coordinator.store import updates
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.operations import Clock
from fedfit_coordinator.store.records import (
    Arrival,
    Device,
    Federation,
    Lease,
    Round,
    Update,
    UpdateSummary,
)
from fedfit_core.formats.wire import Payload
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Learner, UpdateReport

BoundsFor = Callable[[Sequence[UpdateSummary], Sequence[UpdateSummary]], Bounds]
"""Takes the updates to be bounded, and some from earlier rounds."""

# A round with fewer updates than this borrows earlier ones to learn what is usual.
_LEAST_FOR_A_MEDIAN = 20


class Collected(NamedTuple):
    """One learner's updates, ready to be aggregated."""

    read: Callable[[str | None], Iterator[Update]]
    """One in memory at a time. Given a tensor's name, it need read only that."""
    rungs: list[int]
    """Of those that are not left out."""
    clipped: int = 0


class Channel:
    mixes_learners = True
    """Whether the devices of one round may run different learners."""

    def __init__(self, spec: FederationSpec) -> None:
        self._spec = spec

    def shows_tensors(self, payload: Payload, report: UpdateReport) -> bool:
        """Whether an upload is the update itself. Raises for one that should not be, and is."""
        return True

    def add(self, connection: Connection, update_id: int, arrival: Arrival) -> None:
        """An upload has been stored."""

    def leave(self, connection: Connection, round_: Round, lease: Lease) -> None:
        """A device asks for work in a round in which it has had a lease."""

    def is_opening(self, connection: Connection, round_: Round) -> bool:
        """Whether calling the round off now would lose updates that cannot be sent again."""
        return False

    def caution(self, connection: Connection, federation: Federation) -> str | None:
        """What the model lacks for good."""
        return None

    def remove_device(self, connection: Connection, federation: Federation, now: float) -> None:
        """An admin has taken a device's update out of the round under way."""

    def change_classes(self, connection: Connection, federation: Federation, now: float) -> None:
        """An admin is about to."""

    def move_deadlines(
        self, connection: Connection, round_: Round, moved: Callable[[float], float]
    ) -> None:
        """Any that the channel has of its own."""

    def step(self, connection: Connection, round_: Round) -> int:
        """Changes whenever a device that has uploaded may have something more to send."""
        return 0

    def advance(self, database: Database, clock: Clock, round_: Round) -> bool:
        """Take a sealed round as far as it can go now. True once it can be aggregated."""
        return True

    def collect(
        self, connection: Connection, round_: Round, learner: Learner, bounds_for: BoundsFor
    ) -> Collected:
        count = len(updates.ids_in(connection, round_.id))
        recent = updates.recent(connection, round_, max(count, _LEAST_FOR_A_MEDIAN))
        own, earlier = (
            [one for one in part if one.learner == learner]
            for part in (recent[:count], recent[count:])
        )
        return _bounded(connection, own, earlier, bounds_for)

    def collect_kept(
        self, connection: Connection, federation: Federation, bounds_for: BoundsFor
    ) -> Collected:
        """Each device's latest, from any round. Nothing else enters, so removing one is exact."""
        return _bounded(connection, updates.standing(connection, federation.id), (), bounds_for)

    def kept_digest(self, connection: Connection, device: Device) -> str | None:
        return updates.standing_digest(connection, device.federation_id, device.id)

    def mean_loss(self, connection: Connection, round_: Round) -> float | None:
        return updates.totals(connection, round_.id).loss

    def drop_payloads(self, connection: Connection, round_: Round) -> None:
        updates.drop_tensors(connection, round_.id)


def _bounded(
    connection: Connection,
    own: Sequence[UpdateSummary],
    earlier: Sequence[UpdateSummary],
    bounds_for: BoundsFor,
) -> Collected:
    if not own:
        return Collected(lambda _: iter(()), [])
    bounds = bounds_for(own, earlier)
    shares = {one: bounds.share_kept(one.size, one.steps) for one in own}
    admitted = [one for one in own if shares[one]]

    def read(tensor: str | None) -> Iterator[Update]:
        stored = updates.stream(connection, [one.id for one in admitted], tensor)
        return map(bounds.applied_to, stored)

    clipped = sum(share < 1 for share in shares.values())
    return Collected(read, [one.rung for one in admitted], clipped)
