"""A study's own certificate authority, and the TLS settings of those who hold its certificates.

A holder's files are HOLDER.key and HOLDER.pem, beside a copy of the authority's certificate.
"""

import ipaddress
import os
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from fednas.atomic import write_bytes
from fednas.errors import FedNASError

# Every command of a study imports this module before any other that needs these.
try:
    import aiohttp  # noqa: F401
    import nats  # noqa: F401
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
except ImportError as error:
    raise FedNASError(
        "Real sites are an optional install. Run: pip install nats-py~=2.17.0 aiohttp cryptography"
    ) from error

AUTHORITY, SERVER, COORDINATOR, SITE = "authority", "server", "coordinator", "site"
LIFETIME = timedelta(days=5 * 365)
CLOCK_SLACK = timedelta(days=1)


def dns_name(user: str) -> str:
    """Give the name by which the server knows a certificate's holder. It is never looked up."""
    return f"{user}.fednas.invalid"


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True)
class Authority:
    """Signs a study's certificates."""

    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls, folder: Path) -> Self:
        """Make a new authority, and write its key and certificate into a folder."""
        authority = cls(_new_key())
        authority._write(folder, AUTHORITY, authority.key, [])
        return authority

    @classmethod
    def load(cls, folder: Path) -> Self:
        require_valid(folder, AUTHORITY)
        path = folder / f"{AUTHORITY}.key"
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except (OSError, ValueError) as error:
            raise FedNASError(f"Enrolling needs {path}. Restore it.") from error
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return cls(key)

    def issue(self, folder: Path, holder: str, host: str) -> None:
        """Write a new key and its certificate into a folder.

        Args:
            holder: SERVER, COORDINATOR or SITE.
            host: The DNS name or IP address that the certificate is for.
        """
        ip = parse_ip(host)
        name = x509.IPAddress(ip) if ip else x509.DNSName(host)
        purposes = x509.ExtendedKeyUsageOID
        purpose = purposes.SERVER_AUTH if holder == SERVER else purposes.CLIENT_AUTH
        extensions = [x509.SubjectAlternativeName([name]), x509.ExtendedKeyUsage([purpose])]
        self._write(folder, holder, _new_key(), extensions)

    def _write(
        self,
        folder: Path,
        holder: str,
        key: ec.EllipticCurvePrivateKey,
        extensions: list[x509.ExtensionType],
    ) -> None:
        now = datetime.now(UTC)
        is_authority = holder == AUTHORITY
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN=FedNAS {AUTHORITY}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN=FedNAS {holder}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
        )
        builder = builder.not_valid_before(now - CLOCK_SLACK).not_valid_after(now + LIFETIME)
        builder = builder.add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        for extension in (
            _key_usage(signs_certificates=is_authority),
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(self.key, hashes.SHA256())

        pem = serialization.Encoding.PEM
        key_path = folder / f"{holder}.key"
        key_path.touch(0o600, exist_ok=False)
        key_path.write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        )
        write_bytes(folder / f"{holder}.pem", certificate.public_bytes(pem))


def require_valid(folder: Path, holder: str) -> None:
    """Raise unless a holder's certificate and the authority's are valid by this machine's clock."""
    now = datetime.now(UTC)
    for name in (AUTHORITY, holder):
        path = folder / f"{name}.pem"
        try:
            certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except (OSError, ValueError) as error:
            raise FedNASError(
                f"{path} is missing, damaged or not yours. Copy the whole folder again."
            ) from error
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        if not start <= now <= end:
            raise FedNASError(
                f"By this machine's clock it is {now:%Y-%m-%d}, and the certificate {path} is "
                f"valid only from {start:%Y-%m-%d} to {end:%Y-%m-%d}. Set the clock. If it is "
                "right, the coordinator has to enrol the sites in a new folder, for new kits."
            )


def tls_context(folder: Path, holder: str) -> ssl.SSLContext:
    """Make the context of a client that trusts this study's authority, and no other."""
    require_valid(folder, holder)
    key = folder / f"{holder}.key"
    try:
        if os.name == "posix" and key.stat().st_mode & 0o077:  # as unpacking a kit may leave it
            key.chmod(0o600)
        context = ssl.create_default_context(cafile=folder / f"{AUTHORITY}.pem")
        context.load_cert_chain(folder / f"{holder}.pem", key)
    except OSError as error:
        raise FedNASError(
            f"A certificate or key in {folder} is missing, damaged or not yours "
            f"({error.strerror}). Copy the whole folder again."
        ) from error
    return context


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
