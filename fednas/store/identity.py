"""What makes two commands the same run."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fednas.moved import released_name

# These say where and how a run is carried out, not what it computes.
FREE = ("out", "overwrite", "dry_run", "report", "device", "threads", "executor", "logger")
# These name files, which may move. What the files hold is compared instead.
BY_CONTENT = (
    *("dataset.root", "dataset.images", "dataset.url", "dataset.splits_url", "dataset.images_url"),
    *("genotype", "pretrained"),
)
EXTENDABLE = ("rounds", "retrain.rounds")
# Keys that the first release lacked, each with the value at which it changes nothing.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(f"dataset.{key}" for key in ("decoding", "window", "layout", "sheet", "url")),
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
}
# What stands for the parts of an environment that a run's record lacks.
UNRECORDED = {"numerics": "1", "learner code": "unrecorded", "network code": "unrecorded"}


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def computed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a result depends on, by their dotted keys, as the first release has them.

    So a key at its neutral value, or a class that has moved, changes no folder, job or row.
    """
    flat = flattened({key: value for key, value in config.items() if key not in FREE})
    return {
        key: released_name(value) if key.endswith("_target_") and isinstance(value, str) else value
        for key, value in flat.items()
        if key not in NEUTRAL or value != NEUTRAL[key]
    }


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def shortened(name: str, longest: int) -> str:
    """Its first `longest` bytes. One that was cut gets 9 more, which keep it apart from others."""
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= longest:
        return name
    return f"{encoded[:longest].decode(errors='ignore')}-{checksum(name)}"


def folder_name(config: Mapping[str, Any]) -> str:
    """Ends in the numbers of rounds, so that runs of different lengths lie side by side."""
    settings = computed_settings(config)
    totals = "+".join(str(settings.pop(key)) for key in EXTENDABLE)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    names = (re.sub(r"\W", "_", config[group]["name"]) for group in ("dataset", "mode", "baseline"))
    return "-".join([*names, digest.hexdigest()[:8], totals])


@dataclass(frozen=True)
class Identity:
    config: Mapping[str, Any]
    content: Mapping[str, str] = field(default_factory=dict)  # checksums of data and genotypes
    environment: Mapping[str, str] = field(default_factory=dict)
    defaulted: frozenset[str] = frozenset()  # keys at the value that they had before they existed
    # The numbers of rounds that this run uses, each with the schedules that are stretched over it.
    totals: Mapping[str, Sequence[str]] = field(default_factory=dict)
    noise_key: str | None = None  # of a private run, unless it began without one
    working_folder: str | None = None  # that its relative paths began from

    def setting(self, key: str) -> Any:
        return flattened(self.config).get(key)

    def differences_from(self, before: "Identity") -> list[str]:
        """The changes that would make this a different run. More rounds do not."""
        if not before.config:
            return []
        old, new = computed_settings(before.config), computed_settings(self.config)
        differences = []
        for key in {**old, **new}:
            was, now = (each.get(key, NEUTRAL.get(key)) for each in (old, new))
            if was == now or key in BY_CONTENT or (key not in old and key in self.defaulted):
                continue
            if key not in EXTENDABLE or not isinstance(was, int):
                differences.append(f"{key} was {_shown(was)}, and is now {_shown(now)}")
            elif new[key] < was:
                differences.append(f"{key} was {was}, and is now {now}; it can only be raised")
        names = {**before.content, **self.content} if self.content else {}
        changed = (name for name in names if before.content.get(name) != self.content.get(name))
        return differences or [f"the {name} changed" for name in changed]

    def raised_from(self, before: "Identity") -> list[str]:
        return [key for key in EXTENDABLE if self.setting(key) != before.setting(key)]

    def stretched_from(self, before: "Identity") -> Sequence[str]:
        """The schedules that an extension bends. After a longer search, retraining starts anew."""
        return next((self.totals[k] for k in self.raised_from(before) if k in self.totals), ())

    def environment_changes_from(self, before: "Identity") -> list[str]:
        earlier = {**UNRECORDED, **before.environment}
        return [
            f"{name} {earlier[name]} and now has {now}"
            for name, now in self.environment.items()
            if earlier.get(name, now) != now
        ]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
