"""A site's keys for secure aggregation in one study, and the secrets that it shares with others.

Sites are known by their numbers. Each pair of sites derives a secret from its keys, for the masks
that cancel in a sum. To seal is to encrypt for one other site. The rotation secret is shared by all
sites, and seeds the rotation that hides their feature sums from the coordinator.
"""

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

KEYS_FILE = "keys.json"
FORMAT = 1  # of that file
SECRET_BYTES = 32
SEALED_BYTES = SECRET_BYTES + 16  # with Poly1305's tag
ROTATION_LABEL = b"rotation secret"
CODE_GROUPS = 6  # of four hexadecimal digits


def derive(secret: bytes, *purpose: bytes | int) -> bytes:
    """Derive a new 32-byte secret from `secret`, with HKDF (RFC 5869).

    Args:
        secret: The key material.
        purpose: Labels and numbers. Different sequences of them give unrelated secrets.
    """
    parts = [part if isinstance(part, bytes) else part.to_bytes(8) for part in purpose]
    info = b"".join(len(part).to_bytes(4) + part for part in parts)
    return HKDF(SHA256(), SECRET_BYTES, salt=b"fednas", info=info).derive(secret)


def comparison_code(public_keys: Sequence[str]) -> str:
    """Return a short hash of all sites' public keys, which operators compare by phone."""
    digits = hashlib.sha256(" ".join(public_keys).encode()).hexdigest().upper()
    return " ".join(digits[4 * group : 4 * group + 4] for group in range(CODE_GROUPS))


@dataclass(frozen=True)
class SiteKeys:
    """The keys that one site stores in its folder. Keys and secrets are in hexadecimal."""

    private_key: str
    # Every site draws one. The first site's then takes the place of the others'.
    rotation_secret: str
    public_keys: tuple[str, ...] = ()  # of all sites, by their numbers

    @classmethod
    def generate(cls) -> Self:
        """Draw a new private key and a new rotation secret."""
        private_key = X25519PrivateKey.generate().private_bytes_raw()
        return cls(private_key.hex(), secrets.token_hex(SECRET_BYTES))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read the keys from a site's folder."""
        try:
            fields = json.loads((folder / KEYS_FILE).read_bytes())
            if fields["format"] != FORMAT:
                raise FedNASError(f"{folder / KEYS_FILE} is from a newer FedNAS. Upgrade this one.")
            return cls(
                fields["private_key"], fields["rotation_secret"], tuple(fields["public_keys"])
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            remedy = "Restore it: a study cannot go on with other keys than it began with."
            raise Damaged(folder / KEYS_FILE, remedy) from error

    def save(self, folder: Path) -> None:
        """Write the keys into a site's folder, in a file that only its owner may read."""
        content = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_bytes(folder / KEYS_FILE, content.encode(), private=True)

    @property
    def public_key(self) -> str:
        """This site's public key."""
        return _parse_private_key(self.private_key).public_key().public_bytes_raw().hex()

    @property
    def index(self) -> int:
        """This site's number, which is the position of its key among all sites' public keys."""
        return self.public_keys.index(self.public_key)

    def pair_secret(self, other_site: int) -> bytes:
        """Return the secret that only this site and the one with that number can work out."""
        return _shared_secret(self.private_key, self.public_keys[other_site])

    def seal(self, secret: bytes, receiver: int, label: bytes) -> bytes:
        """Encrypt a secret so that only one other site can read it.

        Args:
            secret: What to encrypt.
            receiver: That site's number.
            label: Names the occasion. One label must never seal two different secrets.
        """
        return self._cipher(receiver, receiver, label).encrypt(bytes(12), secret, None)

    def unseal(self, sealed: bytes, sender: int, label: bytes) -> bytes:
        """Decrypt what another site sealed for this one. Raises ValueError if it was changed.

        Args:
            sealed: The encrypted secret.
            sender: The number of the site that sealed it.
            label: The label that it was sealed under.
        """
        try:
            return self._cipher(sender, self.index, label).decrypt(bytes(12), sealed, None)
        except InvalidTag:
            raise ValueError("a sealed secret is not from the site that it names") from None

    def seal_rotation_secret(self) -> tuple[str, ...]:
        """Encrypt this site's rotation secret for each site in turn. The first site does this."""
        secret = bytes.fromhex(self.rotation_secret)
        receivers = range(len(self.public_keys))
        return tuple(self.seal(secret, receiver, ROTATION_LABEL).hex() for receiver in receivers)

    def with_rotation_secret(self, sealed: str) -> Self:
        """Return these keys with the rotation secret that the first site sealed for this one."""
        secret = self.unseal(bytes.fromhex(sealed), 0, ROTATION_LABEL)
        return replace(self, rotation_secret=secret.hex())

    def _cipher(self, other_site: int, receiver: int, label: bytes) -> ChaCha20Poly1305:
        """Return the cipher for one message between this site and another.

        Args:
            other_site: The other site's number.
            receiver: The number of whichever of the two receives the message.
            label: Names the occasion.
        """
        # Each key encrypts one message, in one direction, so a fixed nonce is safe.
        return ChaCha20Poly1305(derive(self.pair_secret(other_site), b"seal", receiver, label))


def set_up_simulated(folders: Sequence[Path]) -> None:
    """Write keys into the folders of simulated sites, as a real study's key exchange would.

    Nothing changes if all have their keys already, as in a resumed run.
    """
    if all((folder / KEYS_FILE).exists() for folder in folders):
        return
    keys = [
        SiteKeys.load(folder) if (folder / KEYS_FILE).exists() else SiteKeys.generate()
        for folder in folders
    ]
    public_keys = tuple(site_keys.public_key for site_keys in keys)
    keys = [replace(site_keys, public_keys=public_keys) for site_keys in keys]
    sealed_secrets = keys[0].seal_rotation_secret()
    for folder, site_keys, sealed in zip(folders, keys, sealed_secrets, strict=True):
        site_keys.with_rotation_secret(sealed).save(folder)


@lru_cache(maxsize=256)
def _parse_private_key(hexadecimal: str) -> X25519PrivateKey:
    """Turn a private key in hexadecimal into an X25519 key."""
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(hexadecimal))


@lru_cache(maxsize=4096)
def _shared_secret(private_key: str, public_key: str) -> bytes:
    """Return the X25519 secret (RFC 7748) of one site's private key and another's public key."""
    other = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
    return _parse_private_key(private_key).exchange(other)
