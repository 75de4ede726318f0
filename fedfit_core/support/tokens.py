"""What a token says beside its secret: `ROLE_SECRET:FEDERATION:FINGERPRINT`.

The fingerprint is that of the coordinator's certificate authority. Either part may be empty.
"""

import hashlib
import ssl
from typing import NamedTuple, Self

AUTHORITY_PATH = "authority.pem"
PROOF_HEADER = "Fedfit-Proof"


class Token(NamedTuple):
    secret: str
    federation: str = ""
    fingerprint: str = ""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        return cls(*(text or "").split(":", 2))

    def __str__(self) -> str:
        return ":".join(self).rstrip(":")


def fingerprint_of(certificate: str) -> str:
    """The SHA-256 that a browser shows for it."""
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate)).hexdigest()


def proof_of(fingerprint: str, admin_token: str) -> str:
    """Ties an authority to the first admin token, which cannot carry a fingerprint.

    It is public, and a person may have chosen that token. So each guess is made slow.
    """
    return hashlib.scrypt(admin_token.encode(), salt=fingerprint.encode(), n=2**14, r=8, p=1).hex()
