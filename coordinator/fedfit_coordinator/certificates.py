"""Make the coordinator's own certificate authority, and the certificates that it signs."""

import ipaddress
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=90)

# A browser that trusts the authority must not then accept it for a bank's site.
_LOCAL_DOMAINS = ("localhost", "local", "lan", "internal", "home.arpa")
# The authority is valid whatever the clock said when it was made.
_ALWAYS = (datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC))
_NO_USE = dict.fromkeys(
    ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"), False
) | {"encipher_only": False, "decipher_only": False, "crl_sign": False}


class KeyPair(NamedTuple):
    """Both as PEM."""

    certificate: str
    key: str


def new_authority(hosts: Iterable[str]) -> KeyPair:
    """It can vouch for any address, but only for local names and these."""
    key = ec.generate_private_key(ec.SECP256R1())
    names = [one for one in _named({*hosts, *_LOCAL_DOMAINS}) if isinstance(one, x509.DNSName)]
    # Browsers tell authorities apart by name.
    own = _subject(f"fedfit authority {x509.random_serial_number() % 16**8:08x}")
    builder = (
        _builder(key, own, own, *_ALWAYS, is_authority=True)
        .add_extension(x509.NameConstraints(names, None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
    return _signed(builder, key, key)


def new_certificate(authority: KeyPair, hosts: Iterable[str], now: float) -> KeyPair:
    """For those of the hosts that the authority can vouch for."""
    issuer = x509.load_pem_x509_certificate(authority.certificate.encode())
    signer = serialization.load_pem_private_key(authority.key.encode(), None)
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    constraints = issuer.extensions.get_extension_for_class(x509.NameConstraints).value
    domains = tuple(f".{one.value}" for one in constraints.permitted_subtrees or ())
    names = [
        one
        for one in _named(hosts)
        if isinstance(one, x509.IPAddress) or f".{one.value}".endswith(domains)
    ]
    key, today = ec.generate_private_key(ec.SECP256R1()), datetime.fromtimestamp(now, UTC)
    period = (today - timedelta(days=1), today + LIFETIME)
    builder = _builder(key, _subject("fedfit coordinator"), issuer.subject, *period)
    for extension in (
        x509.SubjectAlternativeName(names),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    return _signed(builder, key, signer)


def _named(hosts: Iterable[str]) -> list[x509.GeneralName]:
    names = list[x509.GeneralName]()
    for host in sorted(hosts):
        try:
            names.append(x509.IPAddress(ipaddress.ip_address(host.partition("%")[0])))
        except ValueError:
            if host.isascii() and host.replace("-", "").replace(".", "").isalnum():
                names.append(x509.DNSName(host.lower()))
    return names


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _builder(
    key: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    issuer: x509.Name,
    start: datetime,
    end: datetime,
    *,
    is_authority: bool = False,
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(digital_signature=True, key_cert_sign=is_authority, **_NO_USE)
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        .add_extension(usage, critical=True)
    )


def _signed(
    builder: x509.CertificateBuilder,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
) -> KeyPair:
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return KeyPair(
        builder.sign(signer, hashes.SHA256()).public_bytes(pem).decode(),
        key.private_bytes(pem, form, serialization.NoEncryption()).decode(),
    )
