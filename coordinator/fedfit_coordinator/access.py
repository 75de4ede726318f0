"""Make, recognise and revoke the tokens that admins hand out."""

from collections.abc import Callable, Collection

from sqlalchemy import Connection

from fedfit_coordinator.store import devices, federations, rounds, tokens
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.tokens import hash_token, new_token
from fedfit_core.admin import CreatedToken, DeviceStatus, NewToken, TokenStatus
from fedfit_core.errors import Refusal, RefusedError


class Access:
    def __init__(self, database: Database, clock: Callable[[], float]) -> None:
        self._database, self._clock = database, clock

    def recognise(self, token: str, roles: Collection[str]) -> TokenStatus:
        """By its hash, so the time that this takes says nothing about any real token."""
        with self._database.read() as connection:
            found = tokens.find_by_hash(connection, hash_token(token))
        if found is None or found.role not in roles:
            kind = "join token" if "join" in roles else "admin token"
            raise RefusedError(Refusal.UNAUTHORISED, f"this coordinator does not know that {kind}")
        require_valid(found, self._clock())
        return found

    def create_token(self, request: NewToken) -> CreatedToken:
        with self._database.write() as connection:
            return issue(connection, request, self._clock())

    def tokens(self, after: int, limit: int) -> list[TokenStatus]:
        with self._database.read() as connection:
            return tokens.list_after(connection, after, limit)

    def revoke_token(self, token_id: int) -> TokenStatus:
        """Devices that have joined with it stay."""
        with self._database.write() as connection:
            tokens.revoke(connection, token_id, self._clock())
            if revoked := tokens.find(connection, token_id):
                return revoked
        raise RefusedError(Refusal.NOT_FOUND, f"there is no token {token_id}")

    def devices(self, federation: str, after: int, limit: int) -> list[DeviceStatus]:
        with self._database.read() as connection:
            federation_id = federations.named(connection, federation).id
            return devices.list_after(connection, federation_id, after, limit)

    def revoke_device(self, federation: str, device_id: int) -> DeviceStatus:
        with self._database.write() as connection:
            federation_id = federations.named(connection, federation).id
            federations.get(connection, federation_id, lock=True)
            if not devices.revoke(connection, federation_id, device_id, self._clock()):
                raise RefusedError(Refusal.NOT_FOUND, f"{federation!r} has no device {device_id}")
            rounds.release_leases(connection, device_id)
            return devices.list_after(connection, federation_id, device_id - 1, 1)[0]


def issue(connection: Connection, request: NewToken, now: float) -> CreatedToken:
    owner = federations.named(connection, request.federation).id if request.federation else None
    token = new_token(request.role)
    status = tokens.find(connection, tokens.add(connection, request, hash_token(token), owner, now))
    return CreatedToken(**dict(status or {}), token=token)


def require_valid(token: TokenStatus, now: float, code: Refusal = Refusal.UNAUTHORISED) -> None:
    if token.revoked_at is not None:
        raise RefusedError(code, f"the {token.role} token has been revoked")
    if token.expires_at is not None and token.expires_at <= now:
        raise RefusedError(code, f"the {token.role} token has expired; an admin can make another")
