"""Enrolment: the files that say which sites may connect to a coordinator.

`fednas enrol` writes one folder. It has the coordinator's certificates and its list of sites, and
a subfolder for each site. That subfolder is the site's kit, which is handed to it: its key, its
certificate, and the coordinator's address. An address is written HOST:PORT.
"""

import json
import re
import secrets
import shlex
import shutil
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, ValidationError

from fednas.atomic import PARTIAL, write_bytes
from fednas.errors import FedNASError, choose_from
from fednas.options import Options
from fednas.study.certificates import (
    AUTHORITY,
    COORDINATOR,
    SERVER,
    SITE,
    Authority,
    dns_name,
    parse_ip,
)

SERVER_PROGRAM = "nats-server"

MAX_NAME_LENGTH = 60
NOT_IN_FOLDER_NAMES = '/\\:*?"<>|'  # on one system or another
JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and Indic scripts
COORDINATORS_FILES = re.compile(
    rf"(({AUTHORITY}|{SERVER}|{COORDINATOR})\.(key|pem)|{SERVER_PROGRAM}\.(conf|log)"
    rf"|enrolment\.json)({re.escape(PARTIAL)})?"
)

ADDRESS = r"^(\[[0-9a-fA-F:]+\]|[A-Za-z0-9.-]+):[0-9]{1,5}$"
Address = Annotated[str, Field(pattern=ADDRESS)]
# A site's random user name at the message server. It is new for each certificate.
User = Annotated[str, Field(pattern=r"^s[0-9a-f]{16}$")]


class _EnrolmentFile(Options):
    """The fields and methods that the coordinator's and a kit's JSON files have in common."""

    FILE: ClassVar[str]  # the file's name
    ADVICE: ClassVar[str]  # what to tell a user if it cannot be read

    format: Literal[1] = 1
    address: Address  # where sites reach the coordinator

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Read and check this class's file in a folder."""
        path = folder / cls.FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise FedNASError(
                f"{path} is missing, damaged or from a newer FedNAS. {cls.ADVICE}"
            ) from None

    def write(self, folder: Path) -> None:
        """Write this class's file into a folder."""
        write_bytes(folder / self.FILE, json.dumps(self.model_dump(), indent=1).encode())


class Enrolment(_EnrolmentFile):
    """The coordinator's list of the sites that may connect."""

    FILE = "enrolment.json"
    ADVICE = "Give the folder that `fednas enrol` wrote."

    listen: Address  # where the server listens, which differs if a port is forwarded
    users: dict[str, User] = Field(default_factory=dict)  # by the sites' names


class Kit(_EnrolmentFile):
    """What a site needs in order to connect, beside its key and certificate."""

    FILE = "kit.json"
    ADVICE = "Give the folder that `fednas enrol` wrote for this site, such as kits/north."

    site: str  # the site's name
    user: User


def host_of(address: str) -> str:
    """Return the host of HOST:PORT, without the brackets of an IPv6 address."""
    return address.rpartition(":")[0].strip("[]")


def port_of(address: str) -> int:
    """Return the port of HOST:PORT."""
    return int(address.rpartition(":")[2])


def enrol(
    folder: Path,
    address: str | None,
    added: Sequence[str],
    removed: Sequence[str] = (),
    listen: str | None = None,
) -> Enrolment:
    """Add sites to a study, and remove others. If that fails, the folder stays as it was.

    Args:
        folder: Holds the coordinator's files, and a kit for each site.
        address: HOST:PORT, which the sites connect to. Only a new folder needs it.
        added: Names of sites to add. One that is also in `removed` gets a new kit.
        removed: Names of sites to remove.
        listen: HOST:PORT, where the server listens from now on. None leaves that as it is.

    Returns:
        The list of sites after the change.
    """
    for text in (address, listen):
        if text and not (re.fullmatch(ADDRESS, text) and 0 < port_of(text) < 2**16):
            raise FedNASError(f"{text!r:.80} is not an address. Write it as fl.example.org:443.")
    is_new = not (folder / Enrolment.FILE).exists()
    before = _first_enrolment(folder, address) if is_new else Enrolment.of(folder)
    if address not in (None, before.address):
        raise FedNASError(
            f"The kits in {folder} dial {before.address}. For {address}, use a new folder."
        )

    leaving = [_enrolled_name(name, before) for name in removed]
    users = {site: user for site, user in before.users.items() if site not in leaving}
    for name in added:
        _require_usable_name(name, list(users), folder)
        users[_normalize(name)] = f"s{secrets.token_hex(8)}"
    after = before.model_copy(update={"users": users, "listen": listen or before.listen})

    folder.mkdir(0o700, parents=True, exist_ok=True)
    # All is staged first, so that a full disk loses no kit and leaves none half made.
    with TemporaryDirectory(dir=folder, prefix=".enrol-") as temporary:
        staging = Path(temporary)
        if is_new:
            authority = Authority.create(staging)
            authority.issue(staging, SERVER, host_of(after.address))
            authority.issue(staging, COORDINATOR, dns_name(COORDINATOR))
        for name in added:
            site = _normalize(name)
            kit = Kit(address=after.address, site=site, user=users[site])
            # The folder is spelled as it was typed, so that typing it again finds it.
            _write_kit(kit, staging / name, authority_folder=staging if is_new else folder)
        after.write(staging)

        _delete_kits(folder, [*leaving, *added])
        # The list of sites moves last, so that it never names a kit that is not there.
        for path in sorted(staging.iterdir(), key=lambda path: path.name == Enrolment.FILE):
            path.replace(folder / path.name)
    return after


def _normalize(name: str) -> str:
    """Return a name in Unicode's NFC form, as the readers of images do.

    A letter such as ü is then one character. macOS often gives two.
    """
    return unicodedata.normalize("NFC", name)


def _first_enrolment(folder: Path, address: str | None) -> Enrolment:
    """Return the empty list of sites for a new folder, whose sites will connect to `address`.

    The server listens on all interfaces, unless that address is a loopback one.
    """
    if not address:
        raise FedNASError("Say where the sites will reach the coordinator, with --host HOST:PORT.")
    if key := next(folder.glob("*.key"), None):
        raise FedNASError(f"{folder} holds other keys, such as {key.name}. Use a new folder.")
    host = host_of(address)
    ip = parse_ip("127.0.0.1" if host == "localhost" else host)
    if ip is None:
        interface = "0.0.0.0"
    elif ip.version == 6:
        interface = f"[{ip}]" if ip.is_loopback else "[::]"
    else:
        interface = str(ip) if ip.is_loopback else "0.0.0.0"
    return Enrolment(address=address, listen=f"{interface}:{port_of(address)}")


def _enrolled_name(name: str, enrolment: Enrolment) -> str:
    """Return the enrolled site's name that matches a typed one, or raise if there is none."""
    for site in enrolment.users:
        if _normalize(site) == _normalize(name):
            return site
    raise FedNASError(f"{name!r} is not enrolled. Choose from {choose_from([*enrolment.users])}.")


def _is_valid_name(name: str) -> bool:
    """Tell whether a site's name is printable, and can name a folder on every system."""
    if not (re.match(r"\w", name) and len(_normalize(name)) <= MAX_NAME_LENGTH):
        return False
    if name.endswith(" ") or set(name) & set(NOT_IN_FOLDER_NAMES):
        return False
    return all(character.isprintable() or character in JOINERS for character in name)


def _require_usable_name(name: str, enrolled: list[str], folder: Path) -> None:
    """Raise unless a new site, and its kit's folder, can have this name.

    Args:
        name: The new site's name, as it was typed.
        enrolled: The names of the other sites.
        folder: The coordinator's folder, in which the kit would be made.
    """
    if not _is_valid_name(name):
        raise FedNASError(
            f"Give {name!r:.80} a name of up to {MAX_NAME_LENGTH} characters that starts with a "
            f"letter or a digit, does not end in a space, and has none of {NOT_IN_FOLDER_NAMES}"
        )
    if COORDINATORS_FILES.fullmatch(name.casefold()):
        raise FedNASError(f"{name!r} is the name of a coordinator's file. Choose another name.")
    for site in enrolled:
        if _normalize(site).casefold() == _normalize(name).casefold():
            raise FedNASError(
                f"{site!r} is enrolled already. For a new kit, add --remove {shlex.quote(site)}."
            )
    if (folder / name).exists() and not (folder / name / Kit.FILE).exists():
        raise FedNASError(
            f"The new kit would replace {folder / name}, which is not a kit. Move it."
        )


def _write_kit(kit: Kit, kit_folder: Path, authority_folder: Path) -> None:
    """Create a site's kit: a new key and certificate, the authority's certificate, and kit.json.

    Args:
        kit: The content of kit.json.
        kit_folder: The folder to create.
        authority_folder: Has the key of the study's certificate authority.
    """
    kit_folder.mkdir(0o700)
    Authority.load(authority_folder).issue(kit_folder, SITE, dns_name(kit.user))
    shutil.copyfile(authority_folder / f"{AUTHORITY}.pem", kit_folder / f"{AUTHORITY}.pem")
    kit.write(kit_folder)


def _delete_kits(folder: Path, sites: list[str]) -> None:
    """Delete the kits of the sites with those names from the coordinator's folder."""
    names = {_normalize(site) for site in sites}
    for path in list(folder.iterdir()):
        if _normalize(path.name) in names and (path / Kit.FILE).exists():
            shutil.rmtree(path)
