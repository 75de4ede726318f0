"""Whom a connection believes to be the coordinator, and the way that it takes there."""

import ipaddress
import os
import ssl
import urllib.request
from collections.abc import Callable
from contextlib import closing, suppress

import httpx

from fedfit_core.support.errors import InputError
from fedfit_core.support.tokens import (
    AUTHORITY_PATH,
    PROOF_HEADER,
    fingerprint_of,
)

_LARGEST_AUTHORITY_BYTES = 2**14
# OpenSSL's X509_V_FLAG_NO_CHECK_TIME, for which Python has no name.
_ANY_TIME = 0x200000

Vouching = Callable[[str, str], bool]
"""Whether an authority is the right one, by its fingerprint and the proof that came with it."""


class Trust:
    """The usual authorities, or else the coordinator's own if a token vouches for it.

    With a `ca_file`, only that one. Several connections may share what it has found.
    """

    def __init__(
        self,
        ca_file: str | os.PathLike[str] | None = None,
        vouches: Vouching = lambda *_: False,
        *,
        plain_http: bool = False,
    ) -> None:
        setting = os.environ.get("FEDFIT_PLAIN_HTTP", "").lower()
        self.allows_plain = plain_http or setting in ("1", "true", "yes", "on")
        self._ca_file, self._vouches = ca_file or os.environ.get("FEDFIT_CA_FILE"), vouches
        self._own: ssl.SSLContext | None = None
        self.has_met_stranger = False
        """The server has an authority of its own, and no token vouches for that."""

    def open(self, url: httpx.URL) -> httpx.Client:
        if url.scheme == "https":
            return _client(url, self._own or self._usual())
        if not (self.allows_plain or is_loopback(url.host)):
            raise InputError(
                f"others on the network could read plain HTTP to {url.host}. Use https://, or "
                "allow it with --plain-http, plain_http=True or FEDFIT_PLAIN_HTTP=1"
            )
        # Loading certificates costs time and memory that plain HTTP does not need.
        return _client(url, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))

    def reconsider(self, url: httpx.URL) -> bool:
        """After a certificate has failed. True if a new connection will trust something else."""
        if self._own or self._ca_file:
            had_own, self._own = self._own is not None, None
            return had_own
        with suppress(httpx.HTTPError, ValueError, ssl.SSLError):
            certificate, proof = _fetch_authority(url)
            self.has_met_stranger = not self._vouches(fingerprint_of(certificate), proof)
            if not self.has_met_stranger:
                self._own = _trusting_only(certificate)
        return self._own is not None

    def _usual(self) -> ssl.SSLContext:
        if not self._ca_file:
            return _usual_authorities()
        try:
            context = ssl.create_default_context(cafile=self._ca_file)
        except OSError as error:
            is_other = isinstance(error, ssl.SSLError)
            reason = "it holds no PEM certificate" if is_other else error.strerror
            message = f"cannot use the certificate authority {self._ca_file}: {reason}"
            raise InputError(message) from error
        # From Python 3.13, that would reject an authority made by a plain `openssl req -x509`.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


def _fetch_authority(url: httpx.URL) -> tuple[str, str]:
    """From whoever answers, so it sends no token."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with _client(url, context) as client:
        request = client.build_request("GET", AUTHORITY_PATH, timeout=10)
        request.headers["Accept-Encoding"] = "identity"
        with closing(client.send(request, stream=True)) as answer:
            content = next(answer.raise_for_status().iter_raw(_LARGEST_AUTHORITY_BYTES), b"")
            return content.decode(), answer.headers.get(PROOF_HEADER, "")


def _trusting_only(certificate: str) -> ssl.SSLContext:
    """It signs for one coordinator alone, so neither the name nor the date adds anything."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= _ANY_TIME
    # Decoded as it was for its fingerprint, so that no second certificate comes in beside it.
    context.load_verify_locations(cadata=ssl.PEM_cert_to_DER_cert(certificate))
    return context


def _usual_authorities() -> ssl.SSLContext:
    """The system's, which has a company's own, and certifi's, as a container may have none."""
    if os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR"):
        try:
            return httpx.create_ssl_context()
        except OSError as error:
            raise InputError(f"the certificate settings are unusable: {error}") from error
    import certifi
    import truststore

    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(certifi.where())
    return context


def _client(url: httpx.URL, context: ssl.SSLContext) -> httpx.Client:
    try:
        return httpx.Client(base_url=url, verify=context, proxy=proxy_for(url), trust_env=False)
    except (httpx.InvalidURL, ValueError):
        # The error's own text may hold the password.
        advice = "In a password, write # as %23, / as %2F and ? as %3F"
        raise InputError(f"the proxy's address is unusable. {advice}") from None
    except ImportError as error:
        raise InputError(f"the proxy is unusable: {error}") from error


def proxy_for(url: httpx.URL) -> str | None:
    """As curl decides it. httpx knows no ranges in NO_PROXY, and would send loopback there too."""
    proxies = urllib.request.getproxies()
    if not (proxy := proxies.get(url.scheme) or proxies.get("all")) or is_loopback(url.host):
        return None
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(" []"), strict=False)
            if ipaddress.ip_address(url.host) in network:
                return None
    if urllib.request.proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
