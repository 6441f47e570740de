"""A site's part in exchanging the keys for secure aggregation, as a study opens.

Each site makes a key pair, and the coordinator only passes the public keys on. The first site also
draws the rotation secret, from which sites rotate their feature sums, and encrypts it for each of
the others. A site's profile is what it tells the coordinator. Its assignment is what it is told.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fednas.console import console
from fednas.errors import Refusal
from fednas.secure.keys import KEYS_FILE, SiteKeys, comparison_code
from fednas.study.wire import Assignment, StudyConfig


def exchange_keys(folder: Path, config: StudyConfig, has_joined: bool) -> dict[str, Any]:
    """Take this site's next step in the exchange, which depends on how far the study has come.

    Without an assignment, the site makes its key. With one, it checks the others' keys, and the
    first site encrypts the rotation secret. As the study begins, each decrypts and stores that.

    Args:
        folder: The site's output folder, where its keys are stored.
        config: What the coordinator has sent about the study.
        has_joined: Whether the site has begun this study before, so that no key may change.

    Returns:
        The fields to add to the site's profile: `public_key`, and perhaps `rotation_secrets`.
    """
    if not (has_joined or config.has_begun or (folder / KEYS_FILE).exists()):
        SiteKeys.generate().save(folder)
    keys = SiteKeys.load(folder)
    profile_fields: dict[str, Any] = {"public_key": keys.public_key}
    assignment = config.assignment
    if assignment is None:
        return profile_fields

    public_keys = assignment.public_keys
    if public_keys[assignment.index : assignment.index + 1] != (keys.public_key,):
        if not config.has_begun:  # it has come back with another folder, and is assigned anew
            return profile_fields
        raise Refusal(
            f"The coordinator has another key for this site than {folder / KEYS_FILE}. Join with "
            "the out= that this site began the study with."
        )
    if len(set(public_keys)) < len(public_keys) or (has_joined and public_keys != keys.public_keys):
        raise Refusal(
            "The coordinator sent a list of the sites' keys that repeats a key, or has changed "
            "since the study began. Someone may have swapped a key, so this site stops. Contact "
            "the person who runs `fednas serve`, and ask for a new study."
        )
    keys = replace(keys, public_keys=public_keys)
    if assignment.index == 0:
        profile_fields["rotation_secrets"] = keys.seal_rotation_secret()
    if config.has_begun:
        _store_final_keys(keys, assignment, folder)
    return profile_fields


def _store_final_keys(keys: SiteKeys, assignment: Assignment, folder: Path) -> None:
    """Decrypt the rotation secret, store it with the keys, and print the code to compare them by.

    Args:
        keys: This site's key, with the public keys of all sites.
        assignment: Holds the secret, as the first site encrypted it for this one.
        folder: The site's output folder.
    """
    try:
        keys.with_rotation_secret(assignment.rotation_secret or "").save(folder)
    except ValueError:
        raise Refusal(
            "The coordinator passed on a secret for secure aggregation that does not come from the "
            "study's first site, so this site stops. Contact the person who runs `fednas serve`, "
            "and ask for a new study."
        ) from None
    code = comparison_code(keys.public_keys)
    console.print(
        f"The code of all {len(keys.public_keys)} sites' keys is {code}.\n"
        "Compare it with the other sites, by phone. If it differs, stop: someone has swapped a "
        "key.\n"
    )
