"""Bearer tokens. Each is 256 random bits, so a fast hash is enough to store it."""

import hashlib
import hmac
import secrets
from typing import Literal

from sqlalchemy import Connection

from fedfit_coordinator.store import federations, tokens
from fedfit_core.messages.admin import CreatedToken, TokenStatus
from fedfit_core.options import NewToken
from fedfit_core.support.errors import Refusal, RefusedError


def new_token(role: Literal["admin", "read", "join"]) -> str:
    # The prefix also keeps a token from starting with "-", which a shell command reads as a flag.
    return f"{role}_{secrets.token_urlsafe(32)}"


def device_token(key: str, federation: str) -> str:
    """From the device's own random key, so that enrolling again locks no copy of it out."""
    return f"device_{hmac.new(key.encode(), federation.encode(), 'sha256').hexdigest()}"


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def issue(connection: Connection, request: NewToken, now: float) -> CreatedToken:
    name = request.federation
    owner = federations.named(connection, name, lock=True).id if name else None
    token = new_token(request.role)
    status = tokens.find(connection, tokens.add(connection, request, hash_token(token), owner, now))
    return CreatedToken(**dict(status or {}), token=token)


def require_valid(token: TokenStatus, now: float, code: Refusal = Refusal.UNAUTHORISED) -> None:
    if token.revoked_at is not None:
        raise RefusedError(code, f"the {token.role} token has been revoked")
    if token.expires_at is not None and token.expires_at <= now:
        raise RefusedError(code, f"the {token.role} token has expired; an admin can make another")
