"""Names the folder of each job of a sweep, and finds it again after the sweep has grown.

A job is one run of a sweep. The axes are the settings that the sweep varies, and `axis_values` are
one job's values of them, by key. `config` is all that job's settings, nested as in config.yaml.
"""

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
MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 40, 80


def job_name(axis_values: Mapping[str, Any], max_length: int = MAX_NAME_LENGTH) -> str:
    """Name a job as "baseline=ditto,lr=0.01", in a form that every system allows for a folder.

    Args:
        max_length: In bytes. A longer name is cut there, and gets a checksum.
    """
    pairs = (f"{_sanitize(key)}={_sanitize(_value_text(axis_values[key]))}" for key in axis_values)
    return shortened(",".join(pairs), max_length) or "run"


def job_folder(
    sweep_folder: Path, axis_values: Mapping[str, Any], config: Mapping[str, Any]
) -> Path:
    """Find the sweep's subfolder that already holds this job's run, or else name one for it.

    A job's name changes when the sweep gains an axis, so the run may lie under any name. Of several
    that fit, the one with the most rounds is taken.
    """
    named = sweep_folder / job_name(axis_values, migrate.LONGEST_JOB_NAME)  # by an earlier release
    if not os.path.isdir(named):
        named = sweep_folder / job_name(axis_values)
    if _holds_job(named, axis_values, config):
        return named
    folders = sorted(sweep_folder.iterdir())
    matches = [folder for folder in folders if _holds_job(folder, axis_values, config)]
    return max(matches, key=_round_counts, default=named)


def _value_text(value: Any) -> str:
    """Format a setting's value as it is typed on the command line, with null, true and false."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _sanitize(text: str) -> str:
    """Make text short and safe for a folder's name.

    Text that had to change gets a checksum, so that two values never share a folder.
    """
    safe = re.sub(r"[^\w.+-]+", "_", text)[-MAX_VALUE_LENGTH:].strip("._")
    return text if safe == text else f"{safe}-{checksum(text)}"


def _holds_job(folder: Path, axis_values: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Tell whether a folder holds a run with this job's settings.

    The stored run may have fewer rounds, which the job then adds, unless the sweep varies them.
    """
    try:
        stored_config = StoredRun(folder).config
    except FedNASError:
        return False
    old = migrate.NEUTRAL | flattened(stored_config)
    new = migrate.NEUTRAL | flattened(config)
    # An axis such as `threads` changes no result, but its jobs must still be kept apart.
    varied = {key for key in new if key in axis_values or key.removesuffix(".name") in axis_values}

    def is_extension(key: str) -> bool:
        return key in EXTENDABLE and key not in axis_values and old.get(key, new[key]) < new[key]

    keys = {*computed_settings(stored_config), *computed_settings(config), *varied}
    return all(old.get(key) == new.get(key) or is_extension(key) for key in keys)


def _round_counts(folder: Path) -> list[int]:
    """Read the settings `rounds` and `retrain.rounds` of the run in a folder."""
    settings = flattened(StoredRun(folder).config)
    return [settings[key] for key in EXTENDABLE]
