"""The groups that --help lists."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra

from fednas import config


def quick_groups(arguments: Sequence[str]) -> AbstractContextManager[Any]:
    """Hydra would copy all its configs for each group, which takes seconds, and has no hook."""
    if not {"--help", "-h"} & set(arguments):
        return nullcontext()
    from unittest.mock import patch

    listing = _groups(config.searched_folders(arguments))
    return patch.object(Hydra, "format_config_groups", lambda *_: listing)


def _groups(users_folders: Sequence[str]) -> str:
    choices: dict[str, set[str]] = defaultdict(set)
    for folder in (config.CONF, config.ADDED, *map(Path, users_folders)):
        for path in folder.glob("*/*.yaml"):
            choices[path.parent.name].add(path.stem)
    choices["experiment"] |= {path.stem for path in config.EXPERIMENTS.glob("*.yaml")}
    choices["baseline_model"] = choices["model"] - {"supernet", "derived"}
    return "".join(f"{group}: {', '.join(sorted(choices[group]))}\n" for group in sorted(choices))
