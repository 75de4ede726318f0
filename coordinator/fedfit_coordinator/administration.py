"""What an admin can do."""

from collections.abc import Callable

from sqlalchemy.exc import IntegrityError

from fedfit_coordinator.methods import server_half
from fedfit_coordinator.progress import read_status, read_summary
from fedfit_coordinator.store import federations, rounds, versions
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.tokens import hash_token, new_token
from fedfit_core.admin import FederationStatus, FederationSummary
from fedfit_core.errors import Refusal, RefusedError
from fedfit_core.federation import NewFederation


class Administration:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def create(self, request: NewFederation) -> str:
        """Publish version 0, open round 1, and return the join token."""
        spec = request.to_spec()
        state = versions.EncodedState.of(spec.layout, server_half(spec).initial_state())
        token, now = new_token("join"), self._clock()
        try:
            with self._database.write() as connection:
                federation = federations.add(connection, request, spec, now)
                federations.add_join_token(connection, federation.id, hash_token(token), now)
                versions.add(connection, federation.id, 0, state, [0] * len(spec.ladder), now)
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
            if federation := federations.find_by_name(connection, name):
                return read_status(connection, federation, self._clock())
        raise RefusedError(Refusal.NOT_FOUND, f"there is no federation named {name!r}")
