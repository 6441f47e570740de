"""The settings that a run stored, checked. Its folder may have moved, or come from a stranger."""

import os
import re
from collections.abc import Iterator, Mapping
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
DEALING = {"dataset", "partition", "mode", "seed", "unseen_clients"}
DEALING |= {"val_share", "test_share", "official_test"}


def stored_settings(
    folder: RunFolder,
    changes: Mapping[str, Any],
    trust: bool = False,
    data_only: Settings | None = None,
) -> Settings:
    """`changes` go by dotted keys. With `data_only`, all but the data comes from those settings."""
    began, ours = folder.identity(), data_only.as_config() if data_only else {}
    config = {**began.config, "out": str(folder.path), "overwrite": False, "dry_run": False}
    if data_only:
        config = ours | {"unseen_clients": 0} | {x: config[x] for x in config.keys() & DEALING}
    decoding = int(began.environment["decoding"])
    if decoding > NEWEST:
        raise FedNASError(f"{folder.path} read its images with a newer FedNAS. Upgrade this one.")
    # A relative path starts where the run began, or above its folder, or else here.
    starts = map(Path, filter(None, [began.working_folder, *folder.path.resolve().parents]))
    places = ["" if start == Path.cwd() else str(start) for start in starts] + [""]

    def found(path: Any) -> Any:
        if isinstance(path, list):
            return list(map(found, path))
        there = (os.path.join(place, path) for place in places if isinstance(path, str))
        return next(filter(os.path.exists, there), path)

    with reading(folder.path / stored.CONFIG, "Restore it."):
        dataset = config["dataset"] = config["dataset"] | {"decoding": decoding}
        for group, keys in ((config, ("pretrained", "genotype")), (dataset, ("root", "images"))):
            group |= {key: found(group[key]) for key in keys if key in group}
        if not trust:  # CIFAR-10 comes from its own host, if need be
            dataset.pop("url", None)
        if config["genotype"] and not data_only:
            config["genotype"] = _own_genotype(folder, config["genotype"])
        for key, value in changes.items():
            name, _, inner = key.partition(".")
            config[name] = config[name] | {inner: value} if inner else value
    # Checking settings imports what they name, and importing a module runs it.
    for target in () if trust else targets(config):
        if target not in (*known_targets(), *targets(ours)):
            raise Untrusted(target)
    is_given = trust or data_only or "executor.address" in changes
    if flattened(config).get("executor.address") and not is_given:
        raise FedNASError(
            f"{folder.path} names a Dask scheduler, whose answers can run code here. If it is "
            "yours, add --trust. Or choose another executor."
        )
    try:
        return Settings.checked(config)
    except FedNASError as error:
        if any(re.match(rf"{re.escape(key)}[=.: ]", str(error)) for key in changes):
            raise  # the fault lies in a change, and not in what the run stored
        raise FedNASError(f"Cannot use {folder.path / stored.CONFIG}: {error}") from None


def _own_genotype(folder: RunFolder, given: str) -> str:
    """Where its source has changed or is gone, a run that has once ended gives it itself."""
    ended = [folder.path] if folder.finished else [each.folder for each in folder.earlier()]
    with suppress(FedNASError):
        if not ended or genotype_text.load(given) == genotype_text.load(str(ended[0])):
            return given
    return str(ended[0].absolute())


def choice(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


@cache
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
