"""Close rounds: seal in a short transaction, aggregate outside any, publish by compare-and-swap."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection

from fedfit_coordinator.channels import channel_of
from fedfit_coordinator.learners import aggregate, learner_of
from fedfit_coordinator.rounds import deadlines
from fedfit_coordinator.rounds.downloads import LatestVersions
from fedfit_coordinator.rounds.progress import add_version, count_round, rest_if_learnt
from fedfit_coordinator.rounds.settling import mark_settled
from fedfit_coordinator.store import federations, rounds, updates, versions
from fedfit_coordinator.store.database import OUTAGES
from fedfit_coordinator.store.operations import Operations
from fedfit_coordinator.store.records import Federation, Round, RoundState
from fedfit_core.methods import method_named
from fedfit_core.support.wording import amount

logger = logging.getLogger(__name__)


@dataclass
class Closing(Operations):
    _latest: LatestVersions

    def due_rounds(self) -> list[Round]:
        """Seal what is complete, and return every round that waits to be published."""
        with self._database.read() as connection:
            under_way = rounds.list_under_way(connection)
            due = [
                round_
                for round_ in under_way
                if round_.state == RoundState.SEALED or self._is_complete(connection, round_)
            ]
        # The clock may have gone back while no coordinator ran.
        latest = (now := self._clock()) + deadlines.JUMP_SECONDS
        ahead = [one.federation_id for one in under_way if (one.started_at or 0) > latest]
        self._for_each_federation(deadlines.restart, now, ahead)
        sealed = (one for one in due if one.state == RoundState.SEALED or self._seal(one))
        return [round_ for round_ in sealed if self._is_collected(round_)]

    def allow_for_outage(self) -> None:
        self._for_each_federation(deadlines.allow_for_outage, self._clock())

    def follow_clock(self) -> None:
        """Before a sweep. A jump of the system's clock starts every deadline again."""
        if isinstance(clock := self._clock, deadlines.SteadyClock):
            if abs(lag := clock.lag()) > deadlines.JUMP_SECONDS:
                logger.warning("the clock has jumped by %+.0f s; deadlines start again", lag)
                # In this order, no deadline has passed at any moment.
                clock.move(min(0, lag))
                self._for_each_federation(deadlines.restart, clock() + (lag := max(0, lag)))
            clock.move(lag)

    def _for_each_federation(
        self,
        change: Callable[[Connection, Federation, float], None],
        now: float,
        only: Iterable[int] | None = None,
    ) -> None:
        if only is None:
            with self._database.read() as connection:
                only = federations.all_ids(connection)
        for federation_id in only:
            with suppress(federations.FederationGoneError), self._database.write() as connection:
                change(connection, federations.get(connection, federation_id, lock=True), now)

    def publish(self, round_: Round) -> None:
        """Safe to run twice, or in two processes at once: only one result is kept."""
        with self._reading(round_.federation_id) as (connection, federation):
            spec, learner = federation.spec, learner_of(federation.spec)
            revision = federation.revision
            was_unsettled = revision != federation.settled_revision
            if (round_ := rounds.get(connection, round_.id)).state != RoundState.SEALED:
                return
            version = versions.get(connection, federation.id, round_.base_version)
            base = self._latest.slicer(connection, federation, version).state
            state, clipped, rungs, flaw = aggregate(connection, federation, round_, base)
            counted = updates.ids_in(connection, round_.id)
            totals = updates.totals(connection, round_.id)
            totals = totals._replace(loss=learner.mean_loss(connection, round_))
            trained = version.rounds_trained
            if method_named(spec.method).shares_model and not flaw:
                trained = learner.half.rounds_trained(state, trained, rungs)
            use = federations.load_channel_use(connection, federation.id, spec.layout.widths)
            use = federations.with_channels_counted(use, updates.selections(connection, round_.id))
        encoded, now = versions.EncodedState.of(spec.layout, state), self._clock()

        result = {"closed_at": now, "clipped": clipped, "flaw": flaw, **totals._asdict()}
        # If a power cut undoes this, the same version is made again from the same updates.
        with self._changing(federation.id, durable=False) as (connection, federation, _):
            # Erasing a device can have taken an update out meanwhile.
            is_same = (federation.version, federation.revision) == (version.number, revision)
            if not (is_same and updates.ids_in(connection, round_.id) == counted):
                return
            if not rounds.move(
                connection, round_.id, RoundState.SEALED, RoundState.CLOSED, **result
            ):
                return
            federation = add_version(
                connection,
                federation,
                encoded,
                now,
                round=round_.number,
                caution=learner.half.caution(state),
                rounds_trained=trained,
            )
            if not flaw:
                federation = mark_settled(connection, federation, state)
            rest_if_learnt(connection, federation)
            version = versions.latest(connection, federation)
            federations.save_channel_use(connection, federation.id, use)
            federations.count_on(
                connection,
                federation.id,
                updates=totals.accepted,
                uploaded_bytes=totals.upload_bytes,
                downloaded_bytes=totals.download_bytes,
            )
        self._latest.keep(federation, version, state)
        if was_unsettled:
            self._database.scrub()
        _log(federation, round_, totals.accepted, clipped, flaw)

    @property
    def owes_scrub(self) -> bool:
        return self._database.owes_scrub

    def catch_up(self) -> None:
        self._database.catch_up()

    def _is_collected(self, round_: Round) -> bool:
        try:
            with self._database.read() as connection:
                spec = federations.get(connection, round_.federation_id).spec
            return channel_of(spec).advance(self._database, self._clock, round_)
        except federations.FederationGoneError:
            return False
        except OUTAGES:
            raise
        except Exception:
            # It must not hold up the other federations' rounds.
            logger.exception("could not collect the updates of round %d", round_.number)
            return False

    def _is_complete(self, connection: Connection, round_: Round, *, lock: bool = False) -> bool:
        federation = federations.get(connection, round_.federation_id, lock=lock)
        round_ = rounds.get(connection, round_.id)
        return count_round(connection, federation, round_, self._clock()).complete

    def _seal(self, round_: Round) -> bool:
        with self._database.write() as connection:
            # A device may have taken a lease since the first look.
            if complete := self._is_complete(connection, round_, lock=True):
                rounds.move(connection, round_.id, RoundState.OPEN, RoundState.SEALED)
            return complete


def _log(federation: Federation, round_: Round, count: int, clipped: int, flaw: str | None) -> None:
    counts = amount(count, "update") + (f", {clipped} of them clipped" if clipped else "")
    logger.info("%s: round %d closed with %s", federation.name, round_.number, counts)
    if federation.caution:
        logger.warning("%s: %s", federation.name, federation.caution)
    if flaw:
        logger.error("%s: round %d changes nothing, as %s", federation.name, round_.number, flaw)
