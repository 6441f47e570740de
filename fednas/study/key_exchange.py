"""A real site's keys for secure aggregation. The coordinator only passes the public ones on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fednas.console import console
from fednas.errors import Refusal
from fednas.secure.keys import KEYS_FILE, SiteKeys, comparison_code
from fednas.study.wire import StudyConfig


def exchange_keys(folder: Path, config: StudyConfig, has_joined: bool) -> dict[str, Any]:
    """Take this site's next step in the exchange, and give the fields of its profile.

    First it makes its key. Then it gets the others', and the first site seals the rotation secret
    for each of them. As the study begins, each opens that secret and keeps it.

    Args:
        has_joined: Whether the site has begun this study before, so that no key may change.
    """
    if not (has_joined or config.has_begun or (folder / KEYS_FILE).exists()):
        SiteKeys.generate().save(folder)
    keys, assignment = SiteKeys.load(folder), config.assignment
    profile: dict[str, Any] = {"public_key": keys.public_key}
    if assignment is None:
        return profile

    public_keys = assignment.public_keys
    if public_keys[assignment.index : assignment.index + 1] != (keys.public_key,):
        if not config.has_begun:  # it has come back with another folder, and gets a new place
            return profile
        raise Refusal(
            f"The coordinator has another key for this site than {folder / KEYS_FILE}. Join with "
            "the out= that this site began the study with."
        )
    if len(set(public_keys)) < len(public_keys) or (has_joined and public_keys != keys.public_keys):
        raise Refusal("The sites' keys are not those that the study began with. Tell its operator.")
    keys = replace(keys, public_keys=public_keys)
    if assignment.index == 0:
        profile["rotation_secrets"] = keys.sealed_rotation_secrets()
    if config.has_begun:
        try:
            keys.with_rotation_secret(assignment.rotation_secret or "").save(folder)
        except ValueError:
            raise Refusal(
                "The rotation secret is not the first site's. Tell its operator."
            ) from None
        console.print(
            f"The code of all {len(public_keys)} sites' keys is {comparison_code(public_keys)}.\n"
            "Compare it with the other sites, by phone. If it differs, stop: someone stands "
            "between you.\n"
        )
    return profile
