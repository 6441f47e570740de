"""A job's folder: named by what varies, and found again when the sweep has grown."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fednas.errors import FedNASError
from fednas.store import migrate
from fednas.store.identity import EXTENDABLE, checksum, computed_settings, flattened, shortened
from fednas.store.stored import StoredRun

# Windows allows a path 260 characters, and a run's own files take up to 110 of them.
LONGEST_VALUE, LONGEST_NAME = 40, 80


def job_name(values: Mapping[str, Any], longest: int = LONGEST_NAME) -> str:
    """Such as `baseline=ditto,lr=0.01`. It is one folder on every system, whatever the values."""
    name = ",".join(f"{_plain(key)}={_plain(_text(value))}" for key, value in values.items())
    return shortened(name, longest) or "run"


def job_folder(sweep: Path, values: Mapping[str, Any], config: Mapping[str, Any]) -> Path:
    """The folder that holds this run already, under whatever name, or else its own."""
    own = sweep / job_name(values, migrate.LONGEST_JOB_NAME)
    if not os.path.isdir(own):
        own = sweep / job_name(values)
    if _holds(own, values, config):
        return own
    earlier = [folder for folder in sorted(sweep.iterdir()) if _holds(folder, values, config)]
    return max(earlier, key=_lengths, default=own)


def _text(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "null" if value is None else str(value).lower()
    return str(value)


def _plain(text: str) -> str:
    """A text that had to change gets a checksum, so that two values never share a folder."""
    plain = re.sub(r"[^\w.+-]+", "_", text)[-LONGEST_VALUE:].strip("._")
    return text if plain == text else f"{plain}-{checksum(text)}"


def _holds(folder: Path, axes: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether it has these settings. It may have fewer rounds, unless the sweep varies them."""
    try:
        before = StoredRun(folder).config
    except FedNASError:
        return False
    old, new = migrate.NEUTRAL | flattened(before), migrate.NEUTRAL | flattened(config)
    # An axis such as `threads` changes no result, and its jobs are still to be kept apart.
    varied = {key for key in new if key in axes or key.removesuffix(".name") in axes}
    return all(
        old.get(key) == new.get(key)
        or (key in EXTENDABLE and key not in axes and old.get(key, new[key]) < new[key])
        for key in {*computed_settings(before), *computed_settings(config), *varied}
    )


def _lengths(folder: Path) -> list[int]:
    settings = flattened(StoredRun(folder).config)
    return [settings[key] for key in EXTENDABLE]
