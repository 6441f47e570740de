"""The certificates of a study: the coordinator's files, and a folder to hand to each site."""

import ipaddress
import json
import os
import re
import secrets
import shutil
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from fednas.atomic import write_bytes
from fednas.errors import FedNASError, choose_from
from fednas.options import Options

try:
    import nats  # noqa: F401
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
except ImportError as error:
    raise FedNASError(
        "Real sites are an optional install. Run: pip install nats-py~=2.17.0 cryptography"
    ) from error

YEARS = 5
AUTHORITY, SERVER, COORDINATOR, SITE = "authority", "server", "coordinator", "site"
UNUSED = (
    *("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"),
    *("crl_sign", "encipher_only", "decipher_only"),
)
SITE_NAME = re.compile(r"\w[\w -]{0,59}(?<! )")
ADDRESS = r"^(\[[0-9a-fA-F:]+\]|[A-Za-z0-9.-]+):[0-9]{1,5}$"
Address = Annotated[str, Field(pattern=ADDRESS)]
User = Annotated[str, Field(pattern=r"^s[0-9a-f]{16}$")]  # new for each certificate


class _Stored(Options):
    format: Literal[1] = 1
    address: Address  # that sites dial

    @classmethod
    def of(cls, folder: Path) -> Self:
        path = folder / f"{cls.__name__.lower()}.json"
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise FedNASError(f"{path} is missing, damaged or too new. {cls.__doc__}") from None

    def write(self, folder: Path) -> None:
        content = json.dumps(self.model_dump(), indent=1).encode()
        write_bytes(folder / f"{type(self).__name__.lower()}.json", content)


class Enrolment(_Stored):
    """Give the folder that `fednas enrol` wrote."""

    listen: Address
    users: dict[str, User] = Field(default_factory=dict)  # by site


class Kit(_Stored):
    """Give the folder that `fednas enrol` wrote for this site, such as kits/north."""

    site: str
    user: User


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def enrol(
    folder: Path,
    address: str | None,
    added: Sequence[str],
    removed: Sequence[str] = (),
    listen: str | None = None,
) -> Enrolment:
    for given in filter(None, (address, listen)):
        if not (re.match(ADDRESS, given) and 0 < int(given.rpartition(":")[2]) < 2**16):
            raise FedNASError(f"{given!r:.80} is no address. Write it as fl.example.org:443.")
    is_new = not (folder / "enrolment.json").exists()
    if is_new and not address:
        raise FedNASError("Say where the sites will reach the coordinator, with --host HOST:PORT.")
    before = _first_enrolment(str(address)) if is_new else Enrolment.of(folder)
    if address not in (None, before.address):
        raise FedNASError(
            f"The kits in {folder} dial {before.address}. For {address}, use a new folder."
        )
    if unknown := [name for name in removed if name not in before.users]:
        raise FedNASError(
            f"{unknown[0]!r} is not enrolled. Choose from {choose_from([*before.users])}."
        )
    users = {name: user for name, user in before.users.items() if name not in removed}
    for name in added:
        if not SITE_NAME.fullmatch(name):
            raise FedNASError(
                f"Give {name!r:.80} a name of up to 60 letters, digits, spaces, - and _."
            )
        if name.casefold() in map(str.casefold, users):
            raise FedNASError(f"{name!r} is enrolled already. For a new kit, add --remove {name}.")
        if (folder / name).exists() and not (folder / name / "kit.json").exists():
            raise FedNASError(f"{folder / name} is no kit, and would be replaced. Move it away.")
        users[name] = f"s{secrets.token_hex(8)}"

    if is_new:
        if taken := next(folder.glob("*.key"), None):
            raise FedNASError(f"{folder} holds other keys, such as {taken.name}. Use a new folder.")
        _issue(folder, folder / AUTHORITY, None)
        _issue(folder, folder / SERVER, host_of(before.address))
        _issue(folder, folder / COORDINATOR, dns_name(COORDINATOR))
        before.write(folder)
    for name in removed:
        if (folder / name / "kit.json").exists():
            shutil.rmtree(folder / name)
    for name in added:
        _issue(folder, folder / name / SITE, dns_name(users[name]))
        shutil.copyfile(folder / f"{AUTHORITY}.pem", folder / name / f"{AUTHORITY}.pem")
        Kit(address=before.address, site=name, user=users[name]).write(folder / name)
    after = before.model_copy(update={"users": users, "listen": listen or before.listen})
    after.write(folder)
    return after


def dns_name(user: str) -> str:
    """By which the server knows a certificate's holder. It is never looked up."""
    return f"{user}.fednas.invalid"


def tls_context(folder: Path, holder: str) -> ssl.SSLContext:
    """It trusts this study's authority, and no other."""
    key = folder / f"{holder}.key"
    try:
        if key.stat().st_mode & 0o077 and os.name == "posix":  # as unpacking a kit may leave it
            key.chmod(0o600)
        context = ssl.create_default_context(cafile=folder / f"{AUTHORITY}.pem")
        context.load_cert_chain(key.with_suffix(".pem"), key)
    except OSError as error:
        raise FedNASError(
            f"A certificate or key in {folder} is missing, damaged or not yours "
            f"({error.strerror}). Copy the whole folder again."
        ) from error
    return context


def _first_enrolment(address: str) -> Enrolment:
    host, port = host_of(address), address.rpartition(":")[2]
    ip = _ip("127.0.0.1" if host == "localhost" else host)
    everywhere = "[::]" if ip and ip.version == 6 else "0.0.0.0"
    own = f"[{ip}]" if ip and ip.version == 6 else ip
    return Enrolment(
        address=address, listen=f"{own if ip and ip.is_loopback else everywhere}:{port}"
    )


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _issue(folder: Path, stem: Path, name: str | None) -> None:
    """A key and its certificate. Without a name, they are the authority's own."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    signer: Any = key
    if name:
        try:
            signer = serialization.load_pem_private_key(
                (folder / f"{AUTHORITY}.key").read_bytes(), None
            )
        except (OSError, ValueError) as error:
            raise FedNASError(f"Enrolling needs {folder / AUTHORITY}.key. Restore it.") from error
    purpose = (
        x509.ExtendedKeyUsageOID.SERVER_AUTH
        if stem.name == SERVER
        else x509.ExtendedKeyUsageOID.CLIENT_AUTH
    )
    extensions: list[Any] = [
        x509.BasicConstraints(ca=not name, path_length=None),
        x509.KeyUsage(
            **dict.fromkeys(UNUSED, False), digital_signature=True, key_cert_sign=not name
        ),
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ]
    if name:
        holder = x509.IPAddress(ip) if (ip := _ip(name)) else x509.DNSName(name)
        extensions += [x509.SubjectAlternativeName([holder]), x509.ExtendedKeyUsage([purpose])]
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN=FedNAS {AUTHORITY}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN=FedNAS {stem.name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
    )
    builder = builder.not_valid_before(now - timedelta(days=1))  # clocks differ
    builder = builder.not_valid_after(now + timedelta(days=365 * YEARS))
    for each in extensions:
        builder = builder.add_extension(each, critical=isinstance(each, x509.BasicConstraints))

    pem, secret = serialization.Encoding.PEM, stem.with_suffix(".key")
    stem.parent.mkdir(0o700, parents=True, exist_ok=True)
    secret.unlink(missing_ok=True)
    secret.touch(0o600)
    secret.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    write_bytes(stem.with_suffix(".pem"), builder.sign(signer, hashes.SHA256()).public_bytes(pem))
