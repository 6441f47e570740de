"""What makes two commands the same run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# These say where and how a run is carried out, not what it computes.
FREE = ("out", "overwrite", "dry_run", "report", "device", "threads", "executor", "logger")
# These name files, which may move. What the files hold is compared instead.
BY_CONTENT = ("dataset.root", "genotype")
EXTENDABLE = ("rounds", "retrain.rounds")


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def computed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a result depends on, by their dotted keys."""
    return flattened({key: value for key, value in config.items() if key not in FREE})


def folder_name(config: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(computed_settings(config), sort_keys=True).encode())
    names = (config[group]["name"] for group in ("dataset", "mode", "baseline"))
    return "-".join([*names, digest.hexdigest()[:8]])


@dataclass(frozen=True)
class Identity:
    config: Mapping[str, Any]
    content: Mapping[str, str] = field(default_factory=dict)  # checksums of data and genotypes
    environment: Mapping[str, str] = field(default_factory=dict)
    defaulted: frozenset[str] = frozenset()  # keys at the value that they had before they existed

    def setting(self, key: str) -> Any:
        return flattened(self.config).get(key)

    def differences_from(self, before: "Identity") -> list[str]:
        """The changes that would make this a different run. More rounds do not."""
        if not before.config:
            return []
        old, new = computed_settings(before.config), computed_settings(self.config)
        differences = []
        for key in {**old, **new}:
            was, now = old.get(key), new.get(key)
            if was == now or key in BY_CONTENT or (key not in old and key in self.defaulted):
                continue
            if not (key in EXTENDABLE and new[key] > old[key]):
                differences.append(f"{key} was {json.dumps(was)}, and is now {json.dumps(now)}")
        changed = (name for name, now in self.content.items() if before.content.get(name) != now)
        return differences or [f"the {name} changed" for name in changed]

    def environment_changes_from(self, before: "Identity") -> list[str]:
        return [
            f"{name} {was} and now has {self.environment[name]}"
            for name, was in before.environment.items()
            if self.environment.get(name, was) != was
        ]
