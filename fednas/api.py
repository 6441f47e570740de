"""An experiment as a function call, which leaves the caller's process as it found it."""

import json
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.version import VersionBase
from omegaconf.basecontainer import BaseContainer

from fednas import config
from fednas.config.settings import Settings
from fednas.data import own_tensors
from fednas.errors import FedNASError
from fednas.running.experiment import run_experiment
from fednas.stopping import Stopped
from fednas.store.files import shallow
from fednas.store.identity import flattened
from fednas.store.stored import StoredRun


def run(
    *overrides: str,
    clients: own_tensors.ByClient | None = None,
    val: own_tensors.ByClient | own_tensors.Labelled | None = None,
    test: own_tensors.ByClient | own_tensors.Labelled | None = None,
    classes: Sequence[str] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> StoredRun:
    """Start, resume or extend an experiment, and give its `results`, `metrics` and `folder`.

    `run("partition.clients=8", mode="personalized")` takes the command line's settings, as text
    or as keywords. `clients` maps each client's id to its own (images, labels), and
    `config_dir` is the command line's --config-dir.
    """
    if not all(isinstance(each, str) and not each.startswith("-") for each in overrides):
        raise FedNASError(
            'Give each setting as text, such as "rounds=3", or as a keyword, such as rounds=3, '
            "and your own data as clients=. For a sweep, call fednas.run in a loop."
        )
    try:
        groups = {name: shallow(settings).get(name) for name in ("search", "dataset")}
    except RecursionError:
        raise FedNASError(config.TOO_DEEP) from None
    for name, group in groups.items():
        if isinstance(group, Mapping):
            settings |= {f"{name}.{key}": value for key, value in settings.pop(name).items()}
    for key in ("search.budgets", "dataset.rename"):  # whose keys are any text
        if isinstance(settings.get(key), Mapping):
            settings[key] = json.dumps(dict(settings[key]), ensure_ascii=False, default=float)
    given = [*overrides, *(_override(key, value) for key, value in flattened(settings).items())]
    if clients is not None:
        if any(each.partition("=")[0] in ("dataset", "dataset.root") for each in given):
            raise FedNASError("clients= is the dataset. Remove dataset and dataset.root.")
        name, (height, width) = own_tensors.store(clients, val, test, classes)
        own = ["dataset=tensors", f"dataset.root={name}", f"dataset.image_size=[{height},{width}]"]
        given = own + given
    elif any(each is not None for each in (val, test, classes)):
        raise FedNASError("val=, test= and classes= describe your own tensors. Add clients=.")
    with _hydra_of_our_own():
        composed = config.composed(
            given, None if config_dir is None else Path(config_dir).expanduser()
        )
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return run_experiment(Settings.checked(composed))
    except Stopped as stop:
        stopped = stop
    # The caller's handlers are back, and get the signal: Ctrl-C becomes a KeyboardInterrupt.
    signal.raise_signal(stopped.args[0])
    raise KeyboardInterrupt


def _override(key: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if key.startswith("callbacks."):  # whose keys are the user's own
        key = f"++{key}"
    # config.composed quotes paths and genotypes itself.
    as_text = key in config.TEXT_KEYS and not isinstance(value, list | tuple | None)
    return f"{key}={value if as_text else _written(value)}"


def _written(value: Any) -> str:
    """The value in Hydra's grammar."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value), Quote.single).with_quotes()
    if isinstance(value, Sequence):
        return f"[{','.join(map(_written, value))}]"
    return "null" if value is None else str(value)


@contextmanager
def _hydra_of_our_own() -> Iterator[None]:
    """Hydra and OmegaConf keep their state in globals, which the caller's own app may be using."""
    Plugins.instance()  # plugins register their configs once, and must not lose them below
    store = ConfigStore.instance()
    instances, resolvers, configs = Singleton._instances, BaseContainer._resolvers, store.repo
    theirs = (GlobalHydra, JobRuntime, VersionBase)
    Singleton._instances = {kind: each for kind, each in instances.items() if kind not in theirs}
    BaseContainer._resolvers = dict(resolvers)
    store.repo = _copied({name: configs[name] for name in configs if _is_hydras(name)})
    try:
        yield
    finally:
        Singleton._instances, BaseContainer._resolvers, store.repo = instances, resolvers, configs


def _is_hydras(name: str) -> bool:
    return name == "hydra" or name.startswith("_")


def _copied(groups: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _copied(each) if isinstance(each, dict) else each for name, each in groups.items()
    }
