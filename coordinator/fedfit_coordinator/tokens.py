"""Bearer tokens. Each is 256 random bits, so a fast hash is enough to store it."""

import hashlib
import hmac
import secrets
from typing import Literal


def new_token(role: Literal["admin", "read", "join"]) -> str:
    # The prefix also keeps a token from starting with "-", which a shell command reads as a flag.
    return f"{role}_{secrets.token_urlsafe(32)}"


def device_token(key: str, federation: str) -> str:
    """From the device's own random key, so that enrolling again locks no copy of it out."""
    return f"device_{hmac.new(key.encode(), federation.encode(), 'sha256').hexdigest()}"


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
