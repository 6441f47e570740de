"""What makes two commands the same run."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fednas.store.migrate import FIRST_NAMES
from fednas.store.migrate import NEUTRAL as NEUTRAL

# These say where and how a run is carried out and what it is called, not what it computes.
FREE = ("out", "label", "overwrite", "dry_run", "report", "device", "threads", "executor", "logger")
# These say where files lie, or how they are read. What comes of them is compared instead.
BY_CONTENT = (
    *("dataset.root", "dataset.images", "dataset.url", "dataset.splits_url", "dataset.images_url"),
    *("dataset.decoding", "genotype", "pretrained"),
)
EXTENDABLE = ("rounds", "retrain.rounds")
# The fields of an `Identity` that run.json holds.
RECORDED = (
    *("content", "environment", "code", "code_changed", "noise_key", "origin", "working_folder"),
    "revisions",
)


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
    released_code: str | None = None  # the one that an earlier release took of that same code
    code_changed: bool = False  # whether it goes on with other code than it began with
    noise_key: str | None = None  # of a repeatable private run
    origin: Mapping[str, Any] = field(default_factory=dict)  # of its given genotype and weights
    working_folder: str | None = None  # that its relative paths start from
    revisions: Mapping[str, str] = field(default_factory=dict)  # of the Hub's weights that it uses
    faults: Sequence[str] = ()  # for which a new run would be refused. A stored one stays open

    def differences_from(self, before: Self) -> list[str]:
        """The changes that would make this a different run. More rounds do not."""
        old, new = computed_settings(before.config), computed_settings(self.config)
        differences = []
        for key in {**old, **new}:
            was, now = old.get(key, NEUTRAL.get(key)), new.get(key, NEUTRAL.get(key))
            if was == now or key in BY_CONTENT:
                continue
            if key not in EXTENDABLE or not isinstance(was, int):
                differences.append(f"{key} was {_shown(was)}, and is now {_shown(now)}")
            elif new[key] < was:
                differences.append(f"{key} was {was}, and is now {now}; it can only be raised")
        names = {**before.content, **self.content} if self.content else {}
        changed = (name for name in names if before.content.get(name) != self.content.get(name))
        return differences or [f"the {name} changed" for name in changed]

    def has_code_of(self, before: Self) -> bool:
        return before.code in (self.code, self.released_code)

    def extends(self, before: Self) -> bool:
        return any(key in self.totals for key in self._raised(before))

    def cautions_after(self, before: Self) -> Iterator[str]:
        for name, now in self.environment.items():
            if (was := before.environment.get(name, now)) != now and name != "decoding":
                yield f"This run began with {name} {was} and now has {now}, so its bits may differ."
        if self.config.get("label") not in (None, before.config.get("label")):
            yield "A run that has finished keeps its label. To change it, edit its config.yaml."
        raised = self._raised(before)
        for key in (each for each in raised if each not in self.totals):
            yield f"Raising {key} changes nothing: this run goes by {' and '.join(self.totals)}."
        # After a longer search, retraining starts anew.
        for schedule in next((self.totals[key] for key in raised if key in self.totals), ()):
            yield (
                f"{schedule} depends on the number of rounds. Rounds that have run followed the "
                "shorter schedule, so the result will differ from that of a new run of this length."
            )

    def continuing(self, before: Self) -> Self:
        """What the folder records once this command goes on with that run."""
        return replace(
            self,
            environment=before.environment,
            code_changed=before.code_changed or not self.has_code_of(before),
            origin=before.origin or self.origin,
        )

    def _raised(self, before: Self) -> list[str]:
        old, new = flattened(before.config), flattened(self.config)
        return [key for key in EXTENDABLE if old.get(key) != new.get(key)]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
