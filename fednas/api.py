"""`fednas.run`, which runs an experiment as a function call.

It leaves the caller's process as it found it. Settings go to Hydra as overrides, which are
`key=value` texts as on the command line.
"""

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
from fednas.store.files import require_shallow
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
    """Start, resume or extend an experiment.

    For example: `run("partition.clients=8", mode="personalized")`.

    Args:
        overrides: Settings as on the command line, each a `key=value` text.
        clients: Your own training data, as (images, labels) by client id.
        val: Validation data to go with `clients`: one (images, labels), or a pair by client id.
        test: Test data, in the same form as `val`.
        classes: The class names of that data, in the order of their numbers.
        config_dir: A folder of further YAML files, like the command line's --config-dir.
        settings: More settings, as keywords. A dict stands for a group of keys.

    Returns:
        The stored run, which has its `results`, `metrics` and `folder`.
    """
    if not all(isinstance(text, str) and not text.startswith("-") for text in overrides):
        raise FedNASError(
            'Give each setting as text, such as "rounds=3", or as a keyword, such as rounds=3, '
            "and your own data as clients=. For a sweep, call fednas.run in a loop."
        )
    all_overrides = [*overrides, *_keyword_overrides(settings)]
    if clients is not None:
        if any(text.partition("=")[0] in ("dataset", "dataset.root") for text in all_overrides):
            raise FedNASError("clients= is the dataset. Remove dataset and dataset.root.")
        root, (height, width) = own_tensors.store(clients, val, test, classes)
        all_overrides = [
            "dataset=tensors",
            f"dataset.root={root}",
            f"dataset.image_size=[{height},{width}]",
            *all_overrides,
        ]
    elif val is not None or test is not None or classes is not None:
        raise FedNASError("val=, test= and classes= describe your own tensors. Add clients=.")
    config_folder = None if config_dir is None else Path(config_dir).expanduser()
    with _isolated_hydra():
        composed = config.composed(all_overrides, config_folder)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return run_experiment(Settings.checked(composed))
    except Stopped as stop:
        stopped = stop
    # The caller's handlers are back, and get the signal: Ctrl-C becomes a KeyboardInterrupt.
    signal.raise_signal(stopped.args[0])
    raise KeyboardInterrupt


def _keyword_overrides(keywords: Mapping[str, Any]) -> list[str]:
    """Turn `run`'s keyword settings, which may be nested dicts, into `key=value` overrides."""
    settings = dict(keywords)
    try:
        groups = {name: require_shallow(settings).get(name) for name in ("search", "dataset")}
    except RecursionError:
        raise FedNASError(config.TOO_DEEP) from None
    for name, group in groups.items():
        if isinstance(group, Mapping):
            settings |= {f"{name}.{key}": value for key, value in settings.pop(name).items()}
    # These two are passed as JSON and not flattened, because their keys may be any text.
    for key in ("search.budgets", "dataset.rename"):
        if isinstance(settings.get(key), Mapping):
            settings[key] = json.dumps(dict(settings[key]), ensure_ascii=False, default=float)
    return [_override(key, value) for key, value in flattened(settings).items()]


def _override(key: str, value: Any) -> str:
    """Write one setting as a Hydra override. `key` is its dotted name, such as `model.cells`."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if key.startswith("callbacks."):  # the user names these keys, so Hydra must add them
        key = f"++{key}"
    # config.composed quotes paths and genotypes itself.
    as_text = key in config.TEXT_KEYS and not isinstance(value, list | tuple | None)
    return f"{key}={value if as_text else _to_hydra_syntax(value)}"


def _to_hydra_syntax(value: Any) -> str:
    """Write a Python value, such as a number, a path or a list, in Hydra's override grammar."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value), Quote.single).with_quotes()
    if isinstance(value, Sequence):
        return f"[{','.join(map(_to_hydra_syntax, value))}]"
    return "null" if value is None else str(value)


@contextmanager
def _isolated_hydra() -> Iterator[None]:
    """Give Hydra and OmegaConf a fresh global state inside the block, and then restore the old.

    The caller's application may be using Hydra too.
    """
    Plugins.instance()  # plugins register their configs once, and must not lose them below
    store = ConfigStore.instance()
    instances = Singleton._instances
    resolvers = BaseContainer._resolvers
    configs = store.repo
    per_app = (GlobalHydra, JobRuntime, VersionBase)
    Singleton._instances = {kind: instances[kind] for kind in instances if kind not in per_app}
    BaseContainer._resolvers = dict(resolvers)
    built_in = {name: configs[name] for name in configs if name == "hydra" or name.startswith("_")}
    store.repo = _copy_nested(built_in)
    try:
        yield
    finally:
        Singleton._instances = instances
        BaseContainer._resolvers = resolvers
        store.repo = configs


def _copy_nested(groups: Mapping[str, Any]) -> dict[str, Any]:
    """Copy a tree of dicts, without copying its leaves."""
    return {
        name: _copy_nested(entry) if isinstance(entry, dict) else entry
        for name, entry in groups.items()
    }
