"""A job's folder: named by what varies, and found again when the sweep has grown."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from fednas.errors import FedNASError
from fednas.store.identity import (
    EXTENDABLE,
    NEUTRAL,
    checksum,
    computed_settings,
    flattened,
    shortened,
)
from fednas.store.stored import CONFIG, StoredRun

# Windows allows a path 260 characters, and a run's own files take up to 110 of them.
LONGEST_VALUE, LONGEST_NAME = 40, 80
LONGEST_EARLIER_NAME = 160  # which the folders of stored sweeps may have


def job_name(values: Mapping[str, Any], longest: int = LONGEST_NAME) -> str:
    """Such as `baseline=ditto,lr=0.01`. It is one folder on every system, whatever the values."""
    name = ",".join(f"{_plain(key)}={_plain(_text(value))}" for key, value in values.items())
    return shortened(name, longest) or "run"


def job_folder(sweep: Path, values: Mapping[str, Any], config: Mapping[str, Any]) -> Path:
    """The folder that holds this run already, under whatever name, or else its own."""
    own = sweep / job_name(values, LONGEST_EARLIER_NAME)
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
    before = _stored_config(folder)
    if not before:
        return False
    old, new = (NEUTRAL | flattened(each) | computed_settings(each) for each in (before, config))
    # An axis such as `threads` changes no result, and its jobs are still to be kept apart.
    varied = {key for key in new if key in axes or key.removesuffix(".name") in axes}
    return all(
        old.get(key) == new.get(key)
        or (key in EXTENDABLE and key not in axes and old.get(key, new[key]) < new[key])
        for key in {*computed_settings(before), *computed_settings(config), *varied}
    )


def _lengths(folder: Path) -> list[int]:
    settings = flattened(_stored_config(folder))
    return [settings[key] for key in EXTENDABLE]


def _stored_config(folder: Path) -> Mapping[str, Any]:
    try:
        written = (folder / CONFIG).stat()
        return _parsed(folder.absolute(), written.st_mtime_ns, written.st_size)
    except (OSError, FedNASError):
        return {}


@lru_cache(maxsize=4096)
def _parsed(folder: Path, *version: int) -> Mapping[str, Any]:
    """Every new job looks at all the others, and YAML is slow to read."""
    return StoredRun(folder).config
