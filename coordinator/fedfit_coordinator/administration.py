"""What an admin can do."""

from collections.abc import Callable
from dataclasses import replace

from sqlalchemy.exc import IntegrityError

from fedfit_coordinator.access import issue
from fedfit_coordinator.methods import server_half
from fedfit_coordinator.progress import read_status, read_summary
from fedfit_coordinator.store import federations, repairs, rounds, versions
from fedfit_coordinator.store.database import Database
from fedfit_core.admin import FederationStatus, FederationSummary, NewToken
from fedfit_core.errors import InputError, Refusal, RefusedError
from fedfit_core.federation import NewFederation, Origin
from fedfit_core.start import Start


class Administration:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def create(self, request: NewFederation, start: Start | None = None) -> str:
        """Publish version 0, open round 1, and return the join token."""
        spec = request.to_spec()
        if not (spec.origin.given if start else spec.origin == Origin()):
            raise InputError("origin: weights need `given`, and without weights it has no meaning")
        initial = server_half(spec).initial_state()
        if start:
            start.check(spec)
            initial = replace(initial, weights=start.weights)
        state = versions.EncodedState.of(spec.layout, initial)
        limits = {"days": request.join_token_days, "max_uses": request.join_token_uses}
        join, now = (
            NewToken.model_validate({"role": "join", "federation": spec.name} | limits),
            self._clock(),
        )
        try:
            with self._database.write() as connection:
                federation = federations.add(connection, request, spec, now)
                token = issue(connection, join, now).token
                versions.add(connection, federation.id, 0, state, [0] * len(spec.ladder), now)
                if start and start.repairs:
                    repairs.add(connection, federation.id, start.repairs)
                rounds.open_round(connection, federation.id, number=1, base_version=0, now=now)
        except IntegrityError as error:
            message = f"a federation named {request.name!r} exists already"
            raise RefusedError(Refusal.CONFLICT, message) from error
        return token

    def summaries(self) -> list[FederationSummary]:
        with self._database.read() as connection:
            return [read_summary(connection, each) for each in federations.list_all(connection)]

    def status(self, name: str) -> FederationStatus:
        with self._database.read() as connection:
            return read_status(connection, federations.named(connection, name), self._clock())
