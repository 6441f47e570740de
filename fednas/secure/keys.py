"""A site's keys for one study, and the secrets that it derives from them with each other site."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fednas.atomic import write_bytes
from fednas.errors import Damaged, FedNASError

KEYS_FILE, FORMAT = "keys.json", 1
SECRET_BYTES = 32
SEALED_BYTES = SECRET_BYTES + 16  # with Poly1305's tag
ROTATION_LABEL = b"rotation secret"
CODE_GROUPS = 6  # of four hexadecimal digits


def derive(secret: bytes, *purpose: bytes | int) -> bytes:
    """Derive a new secret for that purpose, with HKDF (RFC 5869)."""
    parts = [part if isinstance(part, bytes) else part.to_bytes(8) for part in purpose]
    info = b"".join(len(part).to_bytes(4) + part for part in parts)
    return HKDF(SHA256(), SECRET_BYTES, salt=b"fednas", info=info).derive(secret)


def comparison_code(public_keys: Sequence[str]) -> str:
    """Give the code that operators read to each other. Equal codes mean equal keys."""
    digits = hashlib.sha256(" ".join(public_keys).encode()).hexdigest().upper()
    return " ".join(digits[4 * group : 4 * group + 4] for group in range(CODE_GROUPS))


@dataclass(frozen=True)
class SiteKeys:
    """What a site keeps in its folder. Keys and secrets are in hexadecimal."""

    private_key: str
    # Every site draws one. The first site's then takes the place of the others'.
    rotation_secret: str
    public_keys: tuple[str, ...] = ()  # of all sites, by their numbers

    @classmethod
    def generate(cls) -> Self:
        private_key = X25519PrivateKey.generate().private_bytes_raw()
        return cls(private_key.hex(), secrets.token_hex(SECRET_BYTES))

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            fields = json.loads((folder / KEYS_FILE).read_bytes())
            if fields["format"] != FORMAT:
                raise FedNASError(f"{folder / KEYS_FILE} is from a newer FedNAS. Upgrade this one.")
            keys = fields["private_key"], fields["rotation_secret"], tuple(fields["public_keys"])
            return cls(*keys)
        except (OSError, ValueError, KeyError, TypeError) as error:
            remedy = "Restore it: a study cannot go on with other keys than it began with."
            raise Damaged(folder / KEYS_FILE, remedy) from error

    def save(self, folder: Path) -> None:
        content = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_bytes(folder / KEYS_FILE, content.encode(), private=True)

    @property
    def public_key(self) -> str:
        return _private_key(self.private_key).public_key().public_bytes_raw().hex()

    @property
    def index(self) -> int:
        return self.public_keys.index(self.public_key)

    def pair_secret(self, other_site: int) -> bytes:
        """Give the secret that only this site and the other can work out (X25519, RFC 7748)."""
        return _exchange(self.private_key, self.public_keys[other_site])

    def seal(self, secret: bytes, receiver: int, label: bytes) -> bytes:
        """Encrypt a secret for one other site. A label must never seal two different secrets."""
        return self._cipher(receiver, receiver, label).encrypt(bytes(12), secret, None)

    def unseal(self, sealed: bytes, sender: int, label: bytes) -> bytes:
        """Decrypt what that site sealed for this one. Raises ValueError if it was changed."""
        try:
            return self._cipher(sender, self.index, label).decrypt(bytes(12), sealed, None)
        except InvalidTag:
            raise ValueError("a sealed secret is not from the site that it names") from None

    def sealed_rotation_secrets(self) -> tuple[str, ...]:
        """At the first site: its rotation secret, sealed for each site."""
        secret, receivers = bytes.fromhex(self.rotation_secret), range(len(self.public_keys))
        return tuple(self.seal(secret, receiver, ROTATION_LABEL).hex() for receiver in receivers)

    def with_rotation_secret(self, sealed: str) -> Self:
        """Take over the secret that the first site sealed for this one."""
        secret = self.unseal(bytes.fromhex(sealed), 0, ROTATION_LABEL)
        return replace(self, rotation_secret=secret.hex())

    def _cipher(self, other_site: int, receiver: int, label: bytes) -> ChaCha20Poly1305:
        # Each key encrypts one message, in one direction, so a fixed nonce is safe.
        return ChaCha20Poly1305(derive(self.pair_secret(other_site), b"seal", receiver, label))


def set_up_simulated(folders: Sequence[Path]) -> None:
    """Give simulated sites their keys, as a real study's opening does. A resumed run has them."""
    if all((folder / KEYS_FILE).exists() for folder in folders):
        return
    keys = [
        SiteKeys.load(folder) if (folder / KEYS_FILE).exists() else SiteKeys.generate()
        for folder in folders
    ]
    public_keys = tuple(site_keys.public_key for site_keys in keys)
    keys = [replace(site_keys, public_keys=public_keys) for site_keys in keys]
    sealed_secrets = keys[0].sealed_rotation_secrets()
    for folder, site_keys, sealed in zip(folders, keys, sealed_secrets, strict=True):
        site_keys.with_rotation_secret(sealed).save(folder)


@lru_cache(maxsize=256)
def _private_key(hexadecimal: str) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(hexadecimal))


@lru_cache(maxsize=4096)
def _exchange(private_key: str, public_key: str) -> bytes:
    other = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return _private_key(private_key).exchange(other)
