"""Converts what earlier releases of FedNAS stored to today's format. No other module knows theirs.

The first two releases wrote `"format": 1`, and the third 3. Their files are converted in memory as
they are opened, and on the disk only when a run continues. Their ways of reading images stay in
`data/`, chosen by `dataset.decoding`.

In most functions, `stored` is a file's parsed content. A client's "personal" tensors are those
that it keeps to itself, and a manifest is the JSON file that lists a checkpoint's files.
"""

import hashlib
import inspect
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from fednas.errors import FedNASError
from fednas.options import locate
from fednas.store import sanity

FORMAT = 4  # today's
FIRST_TWO = 1  # the format of the first two releases
THIRD = 3  # the format of the third
RUN_FORMATS = (FIRST_TWO, THIRD, FORMAT)
# Keys that the first release lacked, each with the value at which it changes nothing.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(f"dataset.{key}" for key in ("decoding", "window", "layout", "sheet", "url")),
    **dict.fromkeys(("dataset.frame", "dataset.rename")),
    "dataset.group": "auto",
    "dataset.ignore": [],
    "dataset.images": [],
    "server.name": "fedavg",
    "server._target_": "fednas.federation.server_rules.ServerRule",
    "space.name": "darts",
    "space._target_": "fednas.spaces.darts.Darts",
    "search.simultaneous": False,
    "search.budgets": None,
    "search.pick": "best",
    "pretrained": False,
    "freeze_backbone": False,
    "closed_form_head": False,
    "keep_better": False,
    "val_share": 0.1,
    "test_share": 0.2,
    "official_test": False,
    "adapt_lr": None,
    "client_dropout": 0,
    "unseen_clients": 0,
    "patience": None,
    "max_seconds": None,
    "optimizer": "sgd",
    "proximal": 0,
    "keep_local": [],
    "callbacks": None,
    "privacy.repeatable": False,
    "tuning": "full",
    "secure_aggregation": False,
    "label": None,
}
# Classes that a stored `_target_` may name: their first import path, and today's.
MOVED = {
    "fednas.data.tensors.OwnTensors": "fednas.data.own_tensors.OwnTensors",
    "fednas.outputs.logger.Logger": "fednas.tracking.logger.Logger",
    "fednas.outputs.wandb_logger.WandbLogger": "fednas.tracking.wandb_logger.WandbLogger",
}
# The reverse, because default folders' names hold a checksum of the first paths.
FIRST_NAMES = {today: first for first, today in MOVED.items()}
BACKBONE_MODEL = {"name": "backbone", "_target_": "fednas.models.backbone.Backbone"}
LONGEST_JOB_NAME = 160  # in bytes, of the folders in the first release's sweeps
# The packages whose code the second release did not count as the user's own.
LIBRARIES = {"fednas", "torch", "lightning", "pydantic", *sys.stdlib_module_names}


def require_format(version: object, known: Sequence[int], path: Path) -> None:
    """Raise an error that asks for an upgrade, unless a file's format is one that can be read.

    Args:
        version: The file's "format" field.
        known: The versions that can be read.
        path: The file, for the error.
    """
    if version not in known:
        raise FedNASError(
            f"{path} has format {version!r:.20}, and this FedNAS reads formats up to {max(known)}. "
            "Upgrade FedNAS."
        )


def is_format_1(stored: Mapping[str, Any], path: Path) -> bool:
    """Tell whether one of the first two releases wrote a run's JSON file, which lies at `path`.

    Raises an error for a format that is newer than today's.
    """
    require_format(stored["format"], RUN_FORMATS, path)
    return stored["format"] == FIRST_TWO


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert a run's config.yaml, adding the settings that make it compute today what it did."""
    space, baseline = _choice_name(stored.get("space")), _choice_name(stored.get("baseline"))
    if space == "backbones" and baseline == "local" and "secure_aggregation" not in stored:
        # It searched among backbones whatever its model was.
        stored = stored | {"model": stored["model"] | BACKBONE_MODEL}
    privacy = stored.get("privacy")
    if not isinstance(privacy, dict) or "repeatable" in privacy:  # which the third release added
        return stored

    converted: dict[str, Any] = {"refresh_norms": False} | deepcopy(stored)
    for group in converted.values():
        if isinstance(group, dict) and "_target_" in group:
            group["_target_"] = MOVED.get(group["_target_"], group["_target_"])
    converted["privacy"]["repeatable"] = privacy.get("name") == "dp"  # its noise came from the seed
    search = converted["search"] = {"halves": True} | converted.get("search", {})
    if search.get("pick", "best") != "best" and search.get("shared_rounds") != 0:
        # Runs that pick a network without searching had no phase of shared training.
        keeps_null = search.get("shared_rounds") is None and converted.get("pretrained")
        search["shared_rounds"] = None if keeps_null else 0
    return converted


def _choice_name(group: Any) -> str | None:
    """Return the `name` in a group of stored settings, such as `space`, or None if it has none."""
    return group.get("name") if isinstance(group, dict) else None


def results(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert a run's results.json, adding the fields that its release lacked.

    Args:
        stored: The parsed file.
        path: The file, for the error about an unknown format.
    """
    from_first_release = is_format_1(stored, path)
    if stored["format"] < FORMAT and "sites" in stored:
        stored = stored | {"sites": list(map(_with_calibration_figures, stored["sites"]))}
    if not from_first_release:
        return stored
    converted = dict(stored)
    if "epsilon" in stored:
        converted["nominal_epsilon"] = stored["epsilon"]
    warnings = list(stored.get("warnings", []))
    if "image_size" not in stored:  # the first release, which did not warn of poor scores
        warnings += sanity.run_warnings(stored)
    converted["warnings"] = list(dict.fromkeys(warnings))
    return converted


def _with_calibration_figures(site: dict[str, Any]) -> dict[str, Any]:
    """Add to a site's entry in an old results.json the figures that its calibration bins imply.

    Those are its test images, its expected calibration error (ECE), and the ECE that a perfectly
    calibrated model would show by chance. Sites used to send the bins, and now send the figures.
    """
    bins = site["calibration"]  # each has its images, mean confidence and accuracy
    images = sum(count for count, _, _ in bins)
    gaps = sum(count * abs(confidence - accuracy) for count, confidence, accuracy in bins)
    by_chance = sum(math.sqrt(2 / math.pi * count * abs(p * (1 - p))) for count, p, _ in bins)
    return site | {"test_images": images, "ece": gaps / images, "ece_by_chance": by_chance / images}


def halving_score(stored: Any) -> dict[str, Any]:
    """Convert one validation score of a candidate backbone, from a search's checkpoint.

    Args:
        stored: Today's dict, which is returned as it is, or the third release's list of a site's
            index, its validation images, its summed error and its correct predictions.
    """
    if isinstance(stored, dict):
        return stored
    site, images, error, hits = stored
    return {"sites": [site], "error": error / images, "accuracy": hits / images}


def site_head(shared: Mapping[str, Any], site: int) -> Any:
    """Return a site's own head on a backbone from a checkpoint of the third release, or None.

    Args:
        shared: The checkpoint's global tensors by name, among which that release kept such heads.
        site: The site's index.
    """
    return shared.get(f"own/{site}")


def joined_study(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert the study.json that a real site stored when it joined. Format 1 had other names."""
    if "terms" not in stored:
        return stored
    config, rules = dict(stored["terms"]), dict(stored["rules"])
    config["assignment"] = config.pop("seat")
    rules["min_images"] = rules.pop("fewest")
    folder = stored["working_folder"]
    return {"config": config, "rules": rules, "working_folder": folder, "decoding": 3}


def record(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert a run's run.json, which records its checksums and its software environment.

    Args:
        stored: The parsed file.
        path: The file, for the error about an unknown format.
    """
    if not is_format_1(stored, path):
        return stored
    is_second_release = "numerics" in stored["environment"]
    environment = {"decoding": "2" if is_second_release else "1", "numerics": "1"}
    environment |= stored["environment"]
    environment.pop("learner source", None)
    code = {kind: environment.pop(kind) for kind in list(environment) if kind.endswith(" code")}
    return stored | {"environment": environment, "code": _join_checksums(code)}


def released_code(settings: Any) -> str:
    """Compute the checksum of the user's own code as the second release did, from whole modules.

    Args:
        settings: A run's `Settings`, which name its learner, server rule, network and space.

    Returns:
        Text to compare with the one in such a run's run.json. It is "" without any such code.
    """
    space, search = settings.space.space_class, settings.search
    operations = [locate(name) for name in search.candidates if ":" in name]
    code_by_kind = {
        "learner code": [settings.baseline.learner_class],
        "server code": [type(settings.server)],
        "network code": [locate(settings.model.target), locate(search.target)],
        "space code": [space, space.network, *operations],
    }
    checksums = {}
    for kind, definitions in code_by_kind.items():
        source = "".join(map(_users_source, definitions))
        if source:
            checksums[kind] = hashlib.sha256(source.encode()).hexdigest()[:12]
    return _join_checksums(checksums)


def _users_source(definition: Any) -> str:
    """Return the text of the modules that define a function, or a class and its bases.

    Those of `LIBRARIES` are skipped. Where a module's text is not at hand, the name stands in.
    """
    texts = []
    for code in getattr(definition, "__mro__", [definition]):
        if code.__module__.split(".")[0] not in LIBRARIES:
            try:
                texts.append(inspect.getsource(inspect.getmodule(code) or code))
            except (OSError, TypeError):
                texts.append(getattr(code, "__qualname__", ""))
    return "".join(texts)


def _join_checksums(checksums: Mapping[str, str]) -> str:
    """Join checksums of code, by kind, into one text such as "learner code 1a2b, space code 3c"."""
    return ", ".join(f"{kind} {checksums[kind]}" for kind in sorted(checksums))


def personal(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the names of a client's personal tensors from an old checkpoint.

    `privacy.local_alpha` kept the architecture parameters α under their plain names. Today they
    start with "kept:", as all do that `keep_local` keeps.
    """
    unmarked = [name for name in tensors if not name.startswith("kept:")]
    if not all(name.startswith("architecture.") for name in unmarked):
        return dict(tensors)  # they are a learner's own personal model
    return {f"kept:{name}" if name in unmarked else name: tensors[name] for name in tensors}


def round_of_personal(reference: str) -> int | None:
    """Return the round in an old reference to personal tensors, or None for one of today's.

    An old one is the name of a file beside the global tensors, such as client-0-round-3-….
    """
    return int(reference.split("-")[3]) if reference.startswith("client-") else None


def manifest(body: dict[str, Any], move_to_site: Callable[[int, int, str], str]) -> dict[str, Any]:
    """Return a copy of a manifest's body whose old references to personal tensors are today's.

    Args:
        body: The manifest's content, with its "latest" and "selected" rounds.
        move_to_site: Takes a client's index, a round and an old file's name. It stores that file's
            tensors in the client's own folder, and returns the new reference.
    """
    converted = deepcopy(body)
    for entry in filter(None, (converted["latest"], converted["selected"])):
        for client, reference in entry["personal"].items():
            if round := round_of_personal(reference):
                entry["personal"][client] = move_to_site(int(client), round, reference)
    return converted


def private_rounds(earlier_results: list[dict[str, Any]]) -> dict[str, int]:
    """Count the rounds of the retrainings that were replaced when a run's search was extended.

    They have spent privacy too, and the first release kept no count of them.

    Args:
        earlier_results: The run's results.json from before each of its extensions.

    Returns:
        The number of rounds, by the name of each retraining's checkpoint folder.
    """
    rounds: dict[str, int] = {}
    for earlier in earlier_results:
        phases = earlier["phases"]
        if {"search", "retrain"} <= phases.keys():
            name = f"retrain-after-{phases['search']['rounds']}"
            rounds[name] = max(rounds.get(name, 0), phases["retrain"]["rounds"])
    return rounds
