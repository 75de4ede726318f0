"""Who may call: make, recognise and revoke tokens, and revoke or erase devices."""

from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import Connection

from fedfit_coordinator.learners import learner_of
from fedfit_coordinator.rounds.progress import wake, withdraw_update
from fedfit_coordinator.rounds.settling import Settling
from fedfit_coordinator.store import devices, federations, leases, listings, tokens
from fedfit_coordinator.store.database import zero_deleted
from fedfit_coordinator.store.operations import Actor, Operations, audit
from fedfit_coordinator.store.records import Federation
from fedfit_coordinator.store.tokens import hash_token, issue, require_valid
from fedfit_core.messages.admin import CreatedToken, DeviceStatus, TokenStatus
from fedfit_core.options import NewToken
from fedfit_core.support.errors import Refusal, RefusedError


@dataclass
class Access(Operations):
    _settling: Settling

    def recognise(self, token: str, roles: Collection[str]) -> TokenStatus:
        """By its hash, so the time that this takes says nothing about any real token."""
        with self._database.read() as connection:
            found = tokens.find_by_hash(connection, hash_token(token))
        if found is None or found.role not in roles:
            raise RefusedError(Refusal.UNAUTHORISED, _why_unknown(token, roles))
        require_valid(found, self._clock())
        return found

    def create_token(self, by: Actor, request: NewToken) -> CreatedToken:
        with self._database.write() as connection:
            created = issue(connection, request, self._clock())
            self._record(connection, by, "create token", created)
            return created

    def revoke_token(self, by: Actor, token_id: int) -> TokenStatus:
        """Devices that have joined with it stay."""
        with self._database.write() as connection:
            was_valid = tokens.revoke(connection, token_id, self._clock())
            token = tokens.get(connection, token_id)
            if was_valid:
                self._record(connection, by, "revoke token", token)
            return token

    def revoke_device(
        self, by: Actor, name: str, device_id: int, *, keep: bool = False
    ) -> DeviceStatus:
        """Its statistics are set aside, unless they are kept. Asking again can change that."""
        with self._changing(name) as (connection, federation, now):
            is_new = not listings.device_status(connection, federation, now, device_id).revoked_at
            if is_new:
                _shut_out(connection, federation, device_id, now)
            keeps_updates = learner_of(federation.spec).keeps_updates
            if has_changed := keeps_updates and devices.set_aside(connection, device_id, not keep):
                federations.revise(connection, federation)
            if is_new or has_changed:
                detail = {"device": device_id} | ({"keep": True} if keep else {})
                audit(connection, by, now, "revoke device", name, **detail)
            status = listings.device_status(connection, federation, now, device_id)
        self._settling.settle(federation.id)
        return status

    def erase_device(self, by: Actor, name: str, device_id: int) -> None:
        """Its rows and statistics go. What it added to trained weights or to masked sums stays."""
        with self._changing(name) as (connection, federation, now):
            listings.device_status(connection, federation, now, device_id)
            erase(connection, federation, device_id, now)
            audit(connection, by, now, "erase device", name, device=device_id)
        self._settling.settle(federation.id)
        self._database.scrub()

    def _record(self, connection: Connection, by: Actor, action: str, token: TokenStatus) -> None:
        now = self._clock()
        audit(connection, by, now, action, token.federation, token=token.id, role=token.role)


def erase(connection: Connection, federation: Federation, device_id: int, now: float) -> None:
    zero_deleted(connection)
    (learner := learner_of(federation.spec)).erase(connection, federation, device_id)
    _shut_out(connection, federation, device_id, now)
    devices.remove(connection, device_id)
    if learner.keeps_updates:
        federations.revise(connection, federation)


def _shut_out(connection: Connection, federation: Federation, device_id: int, now: float) -> None:
    devices.revoke(connection, device_id, now)
    wake(connection, federation, now)
    leases.release(connection, device_id)
    withdraw_update(connection, federation, device_id, now)


def _why_unknown(token: str, roles: Collection[str]) -> str:
    """From the token's own prefix, so the answer says nothing about which tokens exist."""
    wanted, claimed = "join" if "join" in roles else "admin", token.partition("_")[0]
    if claimed in ("admin", "read", "join", "device") and claimed not in roles:
        return f"this takes the {wanted} token, and was given the {claimed} token"
    unknown = f"this coordinator does not know that {wanted} token"
    if wanted == "join":
        return f"{unknown}; an admin makes one with `fedfit token create join --federation NAME`"
    return unknown
