"""The settings that a run stored, checked. Its folder may have moved, or come from a stranger."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from fednas.config import CONF
from fednas.config.settings import Settings
from fednas.data.files.scale import NEWEST
from fednas.errors import FedNASError, Untrusted
from fednas.learners.sharing import is_code
from fednas.store import stored
from fednas.store.folder import RunFolder
from fednas.store.identity import flattened
from fednas.store.stored import StoredRun

DEALING = ("dataset", "partition", "mode", "seed", "val_share", "test_share", "official_test")


def stored_settings(
    folder: RunFolder,
    changes: Mapping[str, Any] | None = None,
    trust: bool = False,
    data_only: Settings | None = None,
) -> Settings:
    """`changes` go by dotted keys. With `data_only`, all else comes from those settings."""
    run, began = StoredRun(folder.path), folder.identity()
    config: dict[str, Any] = run.config | {
        "out": str(folder.path),
        "overwrite": False,
        "dry_run": False,
    }
    if data_only:
        kept = config.keys() & {*DEALING, "unseen_clients"}
        config = data_only.as_config() | {"unseen_clients": 0} | {key: config[key] for key in kept}
    places: list[Any] = [*filter(None, [began.working_folder]), ".", *folder.path.resolve().parents]

    decoding = int(began.environment.get("decoding", NEWEST))
    if decoding > NEWEST:
        raise FedNASError(f"{folder.path} read its images with a newer FedNAS. Upgrade this one.")

    def found(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(found, path))
        there = (os.path.join(place, path) for place in places if isinstance(path, str))
        return next(filter(os.path.exists, there), path)

    config |= {key: found(config[key]) for key in config.keys() & {"pretrained", "genotype"}}
    if isinstance(dataset := config.get("dataset"), dict):
        paths = {key: found(dataset[key]) for key in dataset.keys() & {"root", "images"}}
        config["dataset"] = dataset | paths | {"decoding": decoding}
        if not trust:  # CIFAR-10 comes from its own host, if need be
            config["dataset"].pop("url", None)
    if config.get("genotype") and folder.finished and not data_only:  # its source may be gone
        for_all = run.results["genotype"]
        config["genotype"] = json.dumps(for_all) if for_all else str(folder.path.absolute())
    for key, value in (changes or {}).items():
        group, _, name = key.rpartition(".")
        config |= {group: config[group] | {name: value}} if group else {name: value}
    if not trust:
        require_trusted(config, data_only.as_config() if data_only else {})
    try:
        return Settings.checked(config)
    except FedNASError as error:
        raise FedNASError(f"Cannot use {folder.path / stored.CONFIG}: {error}") from None


def choice(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


def require_trusted(config: Mapping[str, Any], *trusted: Mapping[str, Any]) -> None:
    """Checking settings imports what they name, and importing a module runs it."""
    known = known_targets() + [target for each in trusted for target in targets(each)]
    for target in targets(config):
        if target not in known:
            raise Untrusted(target)


def known_targets() -> list[Any]:
    """Those that `conf/` names."""
    ours = (yaml.safe_load(path.read_text(encoding="utf-8")) for path in CONF.rglob("*.yaml"))
    return [target for each in ours for target in targets(each)]


def targets(config: Any) -> Iterator[Any]:
    for key, value in flattened(config or {}).items():
        # A callback may be written as a bare name too.
        is_callback = key.startswith("callbacks") and key.count(".") < 2 and value is not None
        if key.endswith("_target_") or is_callback:
            yield value
        elif key in ("keep_local", "search.candidates") and isinstance(value, list):
            yield from filter(is_code, map(str, value))
