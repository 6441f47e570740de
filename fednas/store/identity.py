"""What makes two commands the same run."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fednas.store.migrate import FIRST_NAMES
from fednas.store.migrate import NEUTRAL as NEUTRAL

# These say where and how a run is carried out, not what it computes.
FREE = ("out", "overwrite", "dry_run", "report", "device", "threads", "executor", "logger")
# These say where files lie, or how they are read. What comes of them is compared instead.
BY_CONTENT = (
    *("dataset.root", "dataset.images", "dataset.url", "dataset.splits_url", "dataset.images_url"),
    *("dataset.decoding", "genotype", "pretrained"),
)
EXTENDABLE = ("rounds", "retrain.rounds")


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


def computed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that a result depends on, by their dotted keys.

    Those at their neutral value are left out, so that a new key renames no folder, job or row.
    """
    flat = flattened({key: value for key, value in config.items() if key not in FREE})
    flat.pop("dataset.decoding", None)
    return {key: flat[key] for key in flat if key not in NEUTRAL or flat[key] != NEUTRAL[key]}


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
    settings |= {k: FIRST_NAMES.get(v, v) for k, v in settings.items() if k.endswith("_target_")}
    totals = "+".join(str(settings.pop(key)) for key in EXTENDABLE)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    names = (re.sub(r"\W", "_", config[group]["name"]) for group in ("dataset", "mode", "baseline"))
    return "-".join([*names, digest.hexdigest()[:8], totals])


@dataclass(frozen=True)
class Identity:
    config: Mapping[str, Any]
    content: Mapping[str, str] = field(default_factory=dict)  # checksums of data and genotypes
    environment: Mapping[str, str] = field(default_factory=dict)
    # The numbers of rounds that this run uses, each with the schedules that are stretched over it.
    totals: Mapping[str, Sequence[str]] = field(default_factory=dict)
    code: str = ""  # a checksum of the user's own
    aliases: tuple[str, ...] = ()  # other checksums of that same code
    noise_key: str | None = None  # of a repeatable private run
    origin: Mapping[str, Any] = field(default_factory=dict)  # of its given genotype and weights
    code_changed: bool = False  # whether it went on with other code than it began with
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
            if was == now or key in BY_CONTENT:
                continue
            if key not in EXTENDABLE or not isinstance(was, int):
                differences.append(f"{key} was {_shown(was)}, and is now {_shown(now)}")
            elif new[key] < was:
                differences.append(f"{key} was {was}, and is now {now}; it can only be raised")
        names = {**before.content, **self.content} if self.content else {}
        changed = (name for name in names if before.content.get(name) != self.content.get(name))
        return differences or [f"the {name} changed" for name in changed]

    def has_code_of(self, before: "Identity") -> bool:
        return not (before.config and self.content) or before.code in (self.code, *self.aliases)

    def raised_from(self, before: "Identity") -> list[str]:
        return [key for key in EXTENDABLE if self.setting(key) != before.setting(key)]

    def stretched_from(self, before: "Identity") -> Sequence[str]:
        """The schedules that an extension bends. After a longer search, retraining starts anew."""
        return next((self.totals[k] for k in self.raised_from(before) if k in self.totals), ())

    def environment_changes_from(self, before: "Identity") -> list[str]:
        earlier = before.environment
        return [
            f"{name} {earlier[name]} and now has {now}"
            for name, now in self.environment.items()
            if earlier.get(name, now) != now and name != "decoding"
        ]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
