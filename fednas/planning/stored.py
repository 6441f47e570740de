"""Loads and checks the settings that a run has stored, to resume it or to rebuild its models.

The run's folder may have moved, so its relative paths are searched for. It may also come from a
stranger, so its "targets" (the code that settings name by `_target_`) are imported only if they
are FedNAS's own, or if the user trusts them. A `config` is the settings as a nested dict.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from fednas.config import CONF
from fednas.config.settings import Settings
from fednas.data.files.scale import NEWEST
from fednas.errors import FedNASError, Untrusted
from fednas.learners.sharing import is_code
from fednas.spaces import genotype_text
from fednas.store import stored
from fednas.store.files import reading
from fednas.store.folder import RunFolder
from fednas.store.identity import flattened

# The settings that decide which images are trained on.
DATA_KEYS = {
    *("dataset", "partition", "mode", "seed", "unseen_clients"),
    *("val_share", "test_share", "official_test"),
}


def stored_settings(
    folder: RunFolder,
    changes: Mapping[str, Any],
    trust: bool = False,
    data_only: Settings | None = None,
) -> Settings:
    """Return the checked settings of the run in a folder.

    Args:
        folder: The stored run.
        changes: Values that replace the stored ones, by keys such as "dataset.root".
        trust: Whether the stored settings may name any code, download address or Dask scheduler.
        data_only: Other settings. If they are given, only the data and its split are the stored
            run's, and all the rest comes from these.
    """
    identity = folder.identity()
    config = {**identity.config, "out": str(folder.path), "overwrite": False, "dry_run": False}
    callers_config = data_only.as_config() if data_only else {}
    if data_only:
        data_config = {key: config[key] for key in config.keys() & DATA_KEYS}
        config = callers_config | {"unseen_clients": 0} | data_config
    decoding = int(identity.environment["decoding"])
    if decoding > NEWEST:
        raise FedNASError(f"{folder.path} read its images with a newer FedNAS. Upgrade this one.")
    base_folders = _base_folders(folder, identity.working_folder)

    with reading(folder.path / stored.CONFIG, "Restore it."):
        dataset = config["dataset"] = config["dataset"] | {"decoding": decoding}
        for group, keys in ((config, ("pretrained", "genotype")), (dataset, ("root", "images"))):
            group |= {key: _relocate(group[key], base_folders) for key in keys if key in group}
        if not trust:  # CIFAR-10 comes from its own host, if need be
            dataset.pop("url", None)
        if config["genotype"] and not data_only:
            config["genotype"] = _genotype_source(folder, config["genotype"])
        for key, value in changes.items():
            name, _, inner_key = key.partition(".")
            config[name] = config[name] | {inner_key: value} if inner_key else value

    if not trust:
        _refuse_unknown_code(config, callers_config)
    scheduler_is_trusted = trust or data_only or "executor.address" in changes
    if flattened(config).get("executor.address") and not scheduler_is_trusted:
        raise FedNASError(
            f"{folder.path} names a Dask scheduler, whose answers can run code here. If it is "
            "yours, add --trust. Or choose another executor."
        )
    try:
        return Settings.checked(config)
    except FedNASError as error:
        if any(re.match(rf"{re.escape(key)}[=.: ]", str(error)) for key in changes):
            raise  # the problem lies in a change, and not in what the run stored
        raise FedNASError(f"Cannot use {folder.path / stored.CONFIG}: {error}") from None


def _base_folders(folder: RunFolder, working_folder: str | None) -> list[str]:
    """List the folders from which a stored run's relative paths may start, the likeliest first.

    They are the `working_folder` in which the run began, each folder above the run's own, and the
    current one, which is written as "".
    """
    folders = list(folder.path.resolve().parents)
    if working_folder:
        folders.insert(0, Path(working_folder))
    return ["" if base == Path.cwd() else str(base) for base in folders] + [""]


def _relocate(path: Any, base_folders: Sequence[str]) -> Any:
    """Join a stored path, or each in a list, to the first of `base_folders` in which it exists.

    A path that is found nowhere, and a value that is no path, is returned as it is.
    """
    if isinstance(path, list):
        return [_relocate(item, base_folders) for item in path]
    if not isinstance(path, str):
        return path
    candidates = (os.path.join(base, path) for base in base_folders)
    return next(filter(os.path.exists, candidates), path)


def _genotype_source(folder: RunFolder, genotype_setting: str) -> str:
    """Return the value for `genotype=` that still gives the architecture that a stored run had.

    That is the stored `genotype_setting`, unless the file that it names has changed or is gone. If
    the run has ever finished, the folder with its own results is then used instead.
    """
    finished = [folder.path] if folder.finished else [run.folder for run in folder.earlier()]
    if not finished:
        return genotype_setting
    with suppress(FedNASError):
        if genotype_text.load(genotype_setting) == genotype_text.load(str(finished[0])):
            return genotype_setting
    return str(finished[0].absolute())


def _refuse_unknown_code(config: Mapping[str, Any], trusted_config: Mapping[str, Any]) -> None:
    """Raise `Untrusted` if `config` names code that neither FedNAS nor `trusted_config` names.

    Checking settings imports what they name, and importing a module runs it.
    """
    for target in targets(config):
        if target not in (*known_targets(), *targets(trusted_config)):
            raise Untrusted(target)


def load_choice(name: str) -> dict[str, Any]:
    """Load one of FedNAS's Hydra config options, by a name such as "executor/inline"."""
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


@cache
def known_targets() -> list[Any]:
    """List the targets that FedNAS's own config files name, which are safe to import."""
    configs = (yaml.safe_load(path.read_text(encoding="utf-8")) for path in CONF.rglob("*.yaml"))
    return [target for config in configs for target in targets(config)]


def targets(config: Any) -> Iterator[Any]:
    """List the import paths of all code that nested settings name. `config` may be None.

    Those are each `_target_`, each callback, and any `module:name` among the `keep_local` rules and
    the candidate operations.
    """
    for key, value in flattened(config or {}).items():
        # A callback may be written as a bare name too.
        is_callback = key.startswith("callbacks") and key.count(".") < 2 and value is not None
        if key.endswith("_target_") or is_callback:
            yield value
        elif key in ("keep_local", "search.candidates") and isinstance(value, list):
            yield from filter(is_code, map(str, value))
