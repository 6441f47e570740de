"""A study's own certificate authority, and the TLS settings made from its certificates.

A certificate's holder is the AUTHORITY, the SERVER, the COORDINATOR or a SITE. The holder's files
are HOLDER.key and HOLDER.pem, in a folder that also has a copy of the authority's certificate.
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

AUTHORITY = "authority"
SERVER = "server"
COORDINATOR = "coordinator"
SITE = "site"
LIFETIME = timedelta(days=5 * 365)
CLOCK_SLACK = timedelta(
    days=1
)  # a new certificate is also valid on a clock that is this far behind


def dns_name(user: str) -> str:
    """Return the DNS name that stands in the certificate of that user of the message server.

    The server tells its users apart by this name. It is never looked up.
    """
    return f"{user}.fednas.invalid"


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return the host as an IP address, or None if it is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True)
class Authority:
    """The certificate authority of one study, which signs its certificates with this key."""

    key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls, folder: Path) -> Self:
        """Make a new authority, and write its key and certificate into a folder."""
        authority = cls(_new_key())
        authority._sign_and_write(folder, AUTHORITY, authority.key, [])
        return authority

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the authority's key from the coordinator's folder, if its certificate is valid."""
        require_valid(folder, AUTHORITY)
        path = folder / f"{AUTHORITY}.key"
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        except (OSError, ValueError) as error:
            raise FedNASError(
                f"{path} is missing or damaged, and enrolling needs it. Restore it from a backup."
            ) from error
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return cls(key)

    def issue(self, folder: Path, holder: str, host: str) -> None:
        """Write a new key and its certificate into a folder.

        Args:
            folder: Where HOLDER.key and HOLDER.pem go.
            holder: SERVER, COORDINATOR or SITE.
            host: The DNS name or IP address that the certificate is for.
        """
        ip = parse_ip(host)
        name = x509.IPAddress(ip) if ip else x509.DNSName(host)
        purposes = x509.ExtendedKeyUsageOID
        purpose = purposes.SERVER_AUTH if holder == SERVER else purposes.CLIENT_AUTH
        extensions = [x509.SubjectAlternativeName([name]), x509.ExtendedKeyUsage([purpose])]
        self._sign_and_write(folder, holder, _new_key(), extensions)

    def _sign_and_write(
        self,
        folder: Path,
        holder: str,
        key: ec.EllipticCurvePrivateKey,
        extensions: list[x509.ExtensionType],
    ) -> None:
        """Sign a certificate for a key, and write both into a folder.

        Args:
            folder: Where HOLDER.key and HOLDER.pem go.
            holder: AUTHORITY, SERVER, COORDINATOR or SITE.
            key: The holder's private key.
            extensions: X.509 extensions beyond those that every certificate here has.
        """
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
    """Raise unless the holder's and the authority's certificates in a folder are valid today."""
    now = datetime.now(UTC)
    for name in (AUTHORITY, holder):
        path = folder / f"{name}.pem"
        try:
            certificate = x509.load_pem_x509_certificate(path.read_bytes())
        except (OSError, ValueError) as error:
            raise FedNASError(
                f"{path} is missing or damaged, or you may not read it. Copy the whole folder "
                "again."
            ) from error
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        if not start <= now <= end:
            raise FedNASError(
                f"By this machine's clock it is {now:%Y-%m-%d}, and the certificate {path} is "
                f"valid only from {start:%Y-%m-%d} to {end:%Y-%m-%d}. Set the clock. If it is "
                "right, the coordinator has to enrol the sites in a new folder, for new kits."
            )


def tls_context(folder: Path, holder: str) -> ssl.SSLContext:
    """Make a TLS client context that shows the holder's certificate from that folder.

    It trusts this study's authority, and no other.
    """
    require_valid(folder, holder)
    key = folder / f"{holder}.key"
    try:
        if os.name == "posix" and key.stat().st_mode & 0o077:  # as unpacking a kit may leave it
            key.chmod(0o600)
        context = ssl.create_default_context(cafile=folder / f"{AUTHORITY}.pem")
        context.load_cert_chain(folder / f"{holder}.pem", key)
    except OSError as error:
        raise FedNASError(
            f"A certificate or key in {folder} is missing or damaged, or you may not read it "
            f"({error.strerror}). Copy the whole folder again."
        ) from error
    return context


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    """Return the X.509 extension that allows signatures, and for an authority certificates too."""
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
