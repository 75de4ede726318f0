"""What the server shows in a TLS handshake: an admin's certificate, or one that renews itself."""

import socket
import ssl
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from fedfit_coordinator.certificates import LIFETIME, KeyPair, new_certificate
from fedfit_core.support.errors import InputError


class Tls:
    def __init__(self) -> None:
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    def renew(self) -> None:
        """Called every few seconds. Open connections carry on."""


class GivenTls(Tls):
    def __init__(self, certificate: Path, key: Path | None) -> None:
        """Without a `key`, the certificate's file holds it too."""
        super().__init__()
        try:
            # An empty password, or an encrypted key would prompt for one.
            self.context.load_cert_chain(certificate, key, password=lambda: "")
        except OSError as error:
            reason = error.strerror
            if isinstance(error, ssl.SSLError):
                reason = "they must be a PEM certificate and its own, unencrypted key"
            message = f"cannot use {certificate} and {key or 'its key'}: {reason}"
            raise InputError(message) from error


class OwnTls(Tls):
    """It follows the clock, the machine's addresses, and an authority that a restore brings."""

    def __init__(
        self,
        authority: Callable[[], KeyPair],
        hosts: Iterable[str],
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__()
        self._authority, self._hosts, self._clock = authority, set(hosts), clock
        self._made_for: object = None
        self._newest = self.context
        # A context that is in use must not change, so each handshake moves to the newest.
        self.context.sni_callback = lambda link, *_: setattr(link, "context", self._newest)
        self.renew()

    def renew(self) -> None:
        authority, hosts, now = self._authority(), self._hosts | _addresses(), self._clock()
        if (wanted := (authority, hosts, now // (LIFETIME / 3).total_seconds())) == self._made_for:
            return
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # Python loads a certificate only from a file.
        with tempfile.TemporaryDirectory() as folder:
            pair = new_certificate(authority, hosts, now)
            (file := Path(folder, "pair.pem")).write_text("".join(pair))
            context.load_cert_chain(file)
        self._newest, self._made_for = context, wanted


def own_names() -> set[str]:
    name = socket.gethostname()
    return {"localhost", name, f"{name.partition('.')[0]}.local"}


def _addresses() -> set[str]:
    found = (one for link in psutil.net_if_addrs().values() for one in link)
    return {one.address for one in found if one.family in (socket.AF_INET, socket.AF_INET6)}
