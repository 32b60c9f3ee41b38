"""A private certificate authority, as the coordinator and the hub each keep one.

Others pin the authority, not the server's certificate, so a server can renew or rename by itself.
Everything passes as PEM bytes.
"""

import hashlib
import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sottovoce.errors import SottovoceError
from sottovoce.storage.files import write_atomically

AUTHORITY_CERTIFICATE, AUTHORITY_KEY = "authority.crt", "authority.key"
_AUTHORITY_DAYS = 20 * 365
_CLOCK_SLACK = timedelta(days=1)  # a new certificate must work for a peer whose clock is behind
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Authority:
    """A self-signed certificate and its key."""

    certificate: bytes
    key: bytes

    @classmethod
    def create(cls, name: str) -> "Authority":
        """Make a new authority, in memory."""
        key = _private(pem := new_key())
        builder = (
            _builder(name, key.public_key(), _AUTHORITY_DAYS, None)
            .issuer_name(_named(name))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(authority=True), critical=True)
        )
        return cls(builder.sign(key, hashes.SHA256()).public_bytes(_PEM), pem)

    @classmethod
    def load(cls, folder: Path) -> "Authority":
        """Read what ``save`` wrote."""
        try:
            found = cls((folder / AUTHORITY_CERTIFICATE).read_bytes(), (folder / AUTHORITY_KEY).read_bytes())
            if _parsed(found.certificate).public_key() != _private(found.key).public_key():
                raise ValueError("the key is another certificate's")
        except (FileNotFoundError, ValueError) as error:
            raise SottovoceError(
                f"{folder}: {AUTHORITY_CERTIFICATE} or {AUTHORITY_KEY} is missing or damaged. "
                "Restore both from a backup."
            ) from error
        return found

    def save(self, folder: Path) -> None:
        """Write the certificate, and the key for its owner alone."""
        write_atomically(folder / AUTHORITY_KEY, self.key, private=True)
        write_atomically(folder / AUTHORITY_CERTIFICATE, self.certificate)

    def issue_server(
        self, key: bytes, hosts: Sequence[str], *, days: float, now: datetime | None = None
    ) -> bytes:
        """Certify a server's private key for these host names and addresses."""
        builder = _builder("Sottovoce server", _private(key).public_key(), days, now).add_extension(
            x509.SubjectAlternativeName([alternative_name(host) for host in hosts]), critical=False
        )
        return self._signed(builder, ExtendedKeyUsageOID.SERVER_AUTH)

    def issue_client(self, request: bytes, name: str, *, days: float, now: datetime | None = None) -> bytes:
        """Certify the key of a ``signing_request`` under our name for it. It cannot pass for a server."""
        try:
            asked = x509.load_pem_x509_csr(request)
            key = asked.public_key()
            if not (isinstance(key, ec.EllipticCurvePublicKey) and asked.is_signature_valid):
                raise ValueError("not signed by its own elliptic-curve key")
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise SottovoceError("The certificate request cannot be read.") from error
        return self._signed(_builder(name, key, days, now), ExtendedKeyUsageOID.CLIENT_AUTH)

    def derived_key(self, purpose: str) -> bytes:
        """Return a 32-byte secret that depends only on the authority's private key and on ``purpose``."""
        secret = _private(self.key).private_numbers().private_value.to_bytes(32)
        return HKDF(hashes.SHA256(), 32, salt=None, info=purpose.encode()).derive(secret)

    def _signed(self, builder: x509.CertificateBuilder, purpose: x509.ObjectIdentifier) -> bytes:
        key = _private(self.key)
        builder = (
            builder.issuer_name(_parsed(self.certificate).subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False
            )
        )
        return builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


def new_key() -> bytes:
    """Return a new P-256 private key."""
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def signing_request(key: bytes) -> bytes:
    """Return a request that proves possession of a private key without giving it away."""
    request = x509.CertificateSigningRequestBuilder().subject_name(_named("Sottovoce client"))
    return request.sign(_private(key), hashes.SHA256()).public_bytes(_PEM)


def fingerprint(certificate: bytes) -> str:
    """Return a certificate's SHA-256, as OpenSSL computes it."""
    return hashlib.sha256(_parsed(certificate).public_bytes(serialization.Encoding.DER)).hexdigest()


def validity(certificate: bytes) -> tuple[datetime, datetime]:
    """Return when a certificate starts and ends."""
    parsed = _parsed(certificate)
    return parsed.not_valid_before_utc, parsed.not_valid_after_utc


def dialled_host(text: str) -> str:
    """Return a host that others can call, as typed with or without brackets."""
    host = text.strip().removeprefix("[").removesuffix("]")
    name = alternative_name(host).value
    if getattr(name, "is_unspecified", False):
        raise SottovoceError(
            f"--host: nobody can call {host}. Give this machine's name or address. To listen on every "
            "interface, there is --listen when it starts."
        )
    return host


def _builder(
    name: str, key: ec.EllipticCurvePublicKey, days: float, now: datetime | None
) -> x509.CertificateBuilder:
    now = now or datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_named(name))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _key_usage(*, authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def alternative_name(host: str) -> x509.GeneralName:
    """Return a host name or an address as a certificate holds it."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        pass
    try:
        name = host.encode("idna").decode()
    except UnicodeError:
        name = ""
    if not name or not all(letter.isalnum() or letter in "-._" for letter in name):
        raise SottovoceError(
            f"{host!r} is not a host name or an address. Give it without a scheme or a port."
        )
    return x509.DNSName(name)


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _parsed(certificate: bytes) -> x509.Certificate:
    return x509.load_pem_x509_certificate(certificate)


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_pem_private_key(key, password=None)
    if not isinstance(loaded, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return loaded
