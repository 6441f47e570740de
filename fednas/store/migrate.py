"""What the earlier releases stored, brought to today's format. No other module knows of theirs.

The first two wrote `"format": 1`, and the third 3. Their files are converted in memory as they are
opened, and on the disk only when a run goes on. Their ways of reading images stay in `data/`,
chosen by `dataset.decoding`.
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

FORMAT = 4
FIRST_TWO, THIRD = 1, 3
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
MOVED = {
    "fednas.data.tensors.OwnTensors": "fednas.data.own_tensors.OwnTensors",
    "fednas.outputs.logger.Logger": "fednas.tracking.logger.Logger",
    "fednas.outputs.wandb_logger.WandbLogger": "fednas.tracking.wandb_logger.WandbLogger",
}
FIRST_NAMES = {now: first for first, now in MOVED.items()}  # which default folders' names hold
BACKBONE_MODEL = {"name": "backbone", "_target_": "fednas.models.backbone.Backbone"}
LONGEST_JOB_NAME = 160  # in bytes, of the folders in the first release's sweeps
LIBRARIES = {"fednas", "torch", "lightning", "pydantic", *sys.stdlib_module_names}


def require_format(found: object, known: Sequence[int], path: Path) -> None:
    if found not in known:
        raise FedNASError(
            f"{path} has format {found!r:.20}, and this FedNAS reads formats up to {max(known)}. "
            "Upgrade FedNAS."
        )


def is_released(content: Mapping[str, Any], path: Path) -> bool:
    """Tell whether one of the first two releases wrote it. Refuses a format from the future."""
    require_format(content["format"], (FIRST_TWO, THIRD, FORMAT), path)
    return content["format"] == FIRST_TWO


def config(stored: dict[str, Any]) -> dict[str, Any]:
    """With the settings that today make it compute what it computed."""
    names = [stored.get(group) for group in ("space", "baseline")]
    names = [group.get("name") if isinstance(group, dict) else None for group in names]
    if names == ["backbones", "local"] and "secure_aggregation" not in stored:
        # It searched among backbones whatever its model was.
        stored = stored | {"model": stored["model"] | BACKBONE_MODEL}
    privacy = stored.get("privacy")
    if not isinstance(privacy, dict) or "repeatable" in privacy:
        return stored
    new: dict[str, Any] = {"refresh_norms": False} | deepcopy(stored)
    for group in (each for each in new.values() if isinstance(each, dict) and "_target_" in each):
        group["_target_"] = MOVED.get(group["_target_"], group["_target_"])
    new["privacy"]["repeatable"] = privacy.get("name") == "dp"  # its noise came from the seed
    search = new["search"] = {"halves": True} | new.get("search", {})
    if search.get("pick", "best") != "best" and search.get("shared_rounds") != 0:
        # Controls had no shared phase.
        keeps_null = search.get("shared_rounds") is None and new.get("pretrained")
        search["shared_rounds"] = None if keeps_null else 0
    return new


def results(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    is_early = is_released(stored, path)
    if stored["format"] < FORMAT and "sites" in stored:
        stored = stored | {"sites": list(map(_with_calibration_figures, stored["sites"]))}
    if not is_early:
        return stored
    nominal = {"nominal_epsilon": stored["epsilon"]} if "epsilon" in stored else {}
    # The first release did not store what its scores say against it.
    warnings = stored.get("warnings", [])
    failed = [] if "image_size" in stored else list(sanity.of_run(stored))
    return stored | nominal | {"warnings": list(dict.fromkeys([*warnings, *failed]))}


def _with_calibration_figures(site: dict[str, Any]) -> dict[str, Any]:
    """Sites used to send their calibration's bins, and now send the figures from those."""
    bins = site["calibration"]  # images, mean confidence and accuracy
    images = sum(count for count, _, _ in bins)
    gaps = sum(count * abs(confidence - accuracy) for count, confidence, accuracy in bins)
    by_chance = sum(math.sqrt(2 / math.pi * count * abs(p * (1 - p))) for count, p, _ in bins)
    return site | {"test_images": images, "ece": gaps / images, "ece_by_chance": by_chance / images}


def halving_score(stored: Any) -> dict[str, Any]:
    """The third release stored a list for each site, with its sums over validation images."""
    if isinstance(stored, dict):
        return stored
    site, images, error, hits = stored
    return {"sites": [site], "error": error / images, "accuracy": hits / images}


def site_head(shared: Mapping[str, Any], site: int) -> Any:
    """Give a site's head on a backbone, which the third release kept with the global tensors."""
    return shared.get(f"own/{site}")


def joined_study(stored: dict[str, Any]) -> dict[str, Any]:
    """Convert a site's study.json, whose format 1 had other names."""
    if "terms" not in stored:
        return stored
    config, rules = dict(stored["terms"]), dict(stored["rules"])
    config["assignment"], rules["min_images"] = config.pop("seat"), rules.pop("fewest")
    folder = stored["working_folder"]
    return {"config": config, "rules": rules, "working_folder": folder, "decoding": 3}


def record(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Of run.json."""
    if not is_released(stored, path):
        return stored
    environment = {"decoding": "2" if "numerics" in stored["environment"] else "1", "numerics": "1"}
    environment |= stored["environment"]
    environment.pop("learner source", None)
    code = {kind: environment.pop(kind) for kind in list(environment) if kind.endswith(" code")}
    return stored | {"environment": environment, "code": _joined(code)}


def released_code(settings: Any) -> str:
    """The checksum of the user's code as the second release took it: of whole modules' text."""

    def text(each: Any) -> str:
        try:
            return inspect.getsource(inspect.getmodule(each) or each)
        except (OSError, TypeError):
            return getattr(each, "__qualname__", "")

    space, search = settings.space.space_class, settings.search
    parts = {
        "learner code": [settings.baseline.learner_class],
        "server code": [type(settings.server)],
        "network code": [locate(settings.model.target), locate(search.target)],
        "space code": [space, space.network, *(locate(x) for x in search.candidates if ":" in x)],
    }
    digests = {}
    for kind, named in parts.items():
        bases = (each for code in named for each in getattr(code, "__mro__", [code]))
        if own := "".join(text(x) for x in bases if x.__module__.split(".")[0] not in LIBRARIES):
            digests[kind] = hashlib.sha256(own.encode()).hexdigest()[:12]
    return _joined(digests)


def _joined(checksums: Mapping[str, str]) -> str:
    return ", ".join(f"{kind} {checksums[kind]}" for kind in sorted(checksums))


def personal(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """`privacy.local_alpha` kept α under its plain name, where `keep_local` marks it."""
    own = [name for name in tensors if not name.startswith("kept:")]
    alpha = own if all(name.startswith("architecture.") for name in own) else ()
    return {f"kept:{name}" if name in alpha else name: tensors[name] for name in tensors}


def round_of_personal(reference: str) -> int | None:
    """Personal tensors lay beside the global ones, in files such as client-0-round-3-…."""
    return int(reference.split("-")[3]) if reference.startswith("client-") else None


def manifest(body: dict[str, Any], hand_over: Callable[[int, int, str], str]) -> dict[str, Any]:
    """`hand_over` gives such a file to its site, and returns the site's reference."""
    new = deepcopy(body)
    for entry in filter(None, (new["latest"], new["selected"])):
        for client, name in entry["personal"].items():
            if round := round_of_personal(name):
                entry["personal"][client] = hand_over(int(client), round, name)
    return new


def private_rounds(earlier_results: list[dict[str, Any]]) -> dict[str, int]:
    """The retrainings that a longer search replaced. The first release kept no count of them."""
    rounds: dict[str, int] = {}
    for phases in (each["phases"] for each in earlier_results):
        if {"search", "retrain"} <= phases.keys():
            name = f"retrain-after-{phases['search']['rounds']}"
            rounds[name] = max(rounds.get(name, 0), phases["retrain"]["rounds"])
    return rounds
