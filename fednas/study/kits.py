"""Who is enrolled in a study: the coordinator's files, and a kit to hand to each site."""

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
User = Annotated[str, Field(pattern=r"^s[0-9a-f]{16}$")]  # new for each certificate


class _Stored(Options):
    FILE: ClassVar[str]
    ADVICE: ClassVar[str]

    format: Literal[1] = 1
    address: Address  # that sites dial

    @classmethod
    def of(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise FedNASError(f"{path} is missing, damaged or too new. {cls.ADVICE}") from None

    def write(self, folder: Path) -> None:
        write_bytes(folder / self.FILE, json.dumps(self.model_dump(), indent=1).encode())


class Enrolment(_Stored):
    """The coordinator's list of sites."""

    FILE = "enrolment.json"
    ADVICE = "Give the folder that `fednas enrol` wrote."

    listen: Address
    users: dict[str, User] = Field(default_factory=dict)  # by site


class Kit(_Stored):
    """What a site knows of its enrolment."""

    FILE = "kit.json"
    ADVICE = "Give the folder that `fednas enrol` wrote for this site, such as kits/north."

    site: str
    user: User


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def port_of(address: str) -> int:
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
        address: HOST:PORT, which the sites dial. Only a new folder needs it.
        added: Names of sites. One that is also in `removed` gets a new kit.
        removed: Names of sites.
        listen: HOST:PORT, where the server listens from now on.
    """
    for text in (address, listen):
        if text and not (re.fullmatch(ADDRESS, text) and 0 < port_of(text) < 2**16):
            raise FedNASError(f"{text!r:.80} is no address. Write it as fl.example.org:443.")
    is_new = not (folder / Enrolment.FILE).exists()
    before = _first_enrolment(folder, address) if is_new else Enrolment.of(folder)
    if address not in (None, before.address):
        raise FedNASError(
            f"The kits in {folder} dial {before.address}. For {address}, use a new folder."
        )

    leaving = [_enrolled_name(name, before) for name in removed]
    users = {site: user for site, user in before.users.items() if site not in leaving}
    for name in added:
        _require_free(name, list(users), folder)
        users[_composed(name)] = f"s{secrets.token_hex(8)}"
    after = before.model_copy(update={"users": users, "listen": listen or before.listen})

    folder.mkdir(0o700, parents=True, exist_ok=True)
    # All is written aside first, so that a full disk loses no kit and leaves none half made.
    with TemporaryDirectory(dir=folder, prefix=".enrol-") as temporary:
        aside = Path(temporary)
        if is_new:
            authority = Authority.create(aside)
            authority.issue(aside, SERVER, host_of(after.address))
            authority.issue(aside, COORDINATOR, dns_name(COORDINATOR))
        for name in added:
            site = _composed(name)
            kit = Kit(address=after.address, site=site, user=users[site])
            # The folder is spelled as it was typed, so that typing it again finds it.
            _write_kit(kit, aside / name, authority_folder=aside if is_new else folder)
        after.write(aside)

        _delete_kits(folder, [*leaving, *added])
        for path in sorted(aside.iterdir(), key=lambda path: path.name == Enrolment.FILE):
            path.replace(folder / path.name)
    return after


def _composed(name: str) -> str:
    """Spell ü as one character, as the readers of images do. macOS often gives two."""
    return unicodedata.normalize("NFC", name)


def _first_enrolment(folder: Path, address: str | None) -> Enrolment:
    if not address:
        raise FedNASError("Say where the sites will reach the coordinator, with --host HOST:PORT.")
    if key := next(folder.glob("*.key"), None):
        raise FedNASError(f"{folder} holds other keys, such as {key.name}. Use a new folder.")
    host = host_of(address)
    ip = parse_ip("127.0.0.1" if host == "localhost" else host)
    if ip and ip.version == 6:
        interface = f"[{ip}]" if ip.is_loopback else "[::]"
    else:
        interface = str(ip) if ip and ip.is_loopback else "0.0.0.0"
    return Enrolment(address=address, listen=f"{interface}:{port_of(address)}")


def _enrolled_name(name: str, enrolment: Enrolment) -> str:
    for site in enrolment.users:
        if _composed(site) == _composed(name):
            return site
    raise FedNASError(f"{name!r} is not enrolled. Choose from {choose_from([*enrolment.users])}.")


def _is_site_name(name: str) -> bool:
    if not (re.match(r"\w", name) and len(_composed(name)) <= MAX_NAME_LENGTH):
        return False
    if name.endswith(" ") or set(name) & set(NOT_IN_FOLDER_NAMES):
        return False
    return all(character.isprintable() or character in JOINERS for character in name)


def _require_free(name: str, enrolled: list[str], folder: Path) -> None:
    """Raise unless a new site, and its kit's folder, can have this name."""
    if not _is_site_name(name):
        raise FedNASError(
            f"Give {name!r:.80} a name of up to {MAX_NAME_LENGTH} characters that starts with a "
            f"letter or a digit, does not end in a space, and has none of {NOT_IN_FOLDER_NAMES}"
        )
    if COORDINATORS_FILES.fullmatch(name.casefold()):
        raise FedNASError(f"{name!r} is the name of a coordinator's file. Choose another.")
    for site in enrolled:
        if _composed(site).casefold() == _composed(name).casefold():
            raise FedNASError(
                f"{site!r} is enrolled already. For a new kit, add --remove {shlex.quote(site)}."
            )
    if (folder / name).exists() and not (folder / name / Kit.FILE).exists():
        raise FedNASError(f"{folder / name} is no kit, and would be replaced. Move it away.")


def _write_kit(kit: Kit, kit_folder: Path, authority_folder: Path) -> None:
    kit_folder.mkdir(0o700)
    Authority.load(authority_folder).issue(kit_folder, SITE, dns_name(kit.user))
    shutil.copyfile(authority_folder / f"{AUTHORITY}.pem", kit_folder / f"{AUTHORITY}.pem")
    kit.write(kit_folder)


def _delete_kits(folder: Path, sites: list[str]) -> None:
    names = {_composed(site) for site in sites}
    for path in list(folder.iterdir()):
        if _composed(path.name) in names and (path / Kit.FILE).exists():
            shutil.rmtree(path)
