"""Decides whether two commands are the same run, so that the second may continue the first.

They are if they agree in every setting that affects the result, and in their data and code. Only
the numbers of rounds may rise. A `config` is a run's settings as a nested dict. `NEUTRAL` gives,
for each key that a later release added, the value at which it changes nothing.
"""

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
# These say where files lie, or how they are read. Checksums of the content are compared instead.
BY_CONTENT = (
    *("dataset.root", "dataset.images", "dataset.url", "dataset.splits_url", "dataset.images_url"),
    *("dataset.decoding", "genotype", "pretrained"),
)
EXTENDABLE = ("rounds", "retrain.rounds")  # these may be raised for a stored run
# The fields of an `Identity` that run.json holds.
RECORDED = (
    *("content", "environment", "code", "code_changed", "noise_key", "origin", "working_folder"),
    "revisions",
)


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into one dict with dotted keys, which all start with `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def computed_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a run's result depends on, by their dotted keys.

    Those at their neutral value are left out, so that a new key renames no folder, job or row.
    """
    flat = flattened({key: value for key, value in config.items() if key not in FREE})
    flat.pop("dataset.decoding", None)
    return {key: flat[key] for key in flat if key not in NEUTRAL or flat[key] != NEUTRAL[key]}


def checksum(text: str) -> str:
    """Return the first 8 hexadecimal digits of the text's SHA-256, for use in names."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]


def shortened(name: str, max_bytes: int) -> str:
    """Cut a name to `max_bytes` of UTF-8, if it is longer.

    A name that was cut then gets 9 more bytes: a dash and a checksum, which keep it unique.
    """
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) <= max_bytes:
        return name
    return f"{encoded[:max_bytes].decode(errors='ignore')}-{checksum(name)}"


def folder_name(config: Mapping[str, Any]) -> str:
    """Return the default name of a run's folder: DATASET-MODE-BASELINE-CHECKSUM-ROUNDS.

    The checksum is of the other settings, so runs that differ only in length lie side by side.
    """
    settings = computed_settings(config)
    for key, value in settings.items():
        if key.endswith("_target_"):  # a class that has moved must not rename the folder
            settings[key] = FIRST_NAMES.get(value, value)
    rounds = "+".join(str(settings.pop(key)) for key in EXTENDABLE)
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    names = (re.sub(r"\W", "_", config[group]["name"]) for group in ("dataset", "mode", "baseline"))
    return "-".join([*names, digest.hexdigest()[:8], rounds])


@dataclass(frozen=True)
class Identity:
    """All that a run is made from. In the methods, `stored` is that of the run in the folder.

    Attributes:
        config: Its settings.
        content: Checksums of its data, genotypes and pretrained weights, by those words.
        environment: What may change its bits, such as the device and torch's version, by name.
        totals: The keys of `EXTENDABLE` that this run uses, each with the settings of the schedules
            that depend on that number of rounds.
        code: A checksum of the user's own code.
        released_code: The checksum that an earlier release would take of that same code.
        code_changed: Whether it goes on with other code than it began with.
        noise_key: Keys the noise of a repeatable private run.
        origin: Which data its given genotype and weights were made from, by their settings' keys.
        working_folder: The folder that its relative paths start from.
        revisions: By architecture, the revision of the Hugging Face Hub's weights that it uses.
        faults: The errors with which a new run would be refused. A stored one only warns of them.
    """

    config: Mapping[str, Any]
    content: Mapping[str, str] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    totals: Mapping[str, Sequence[str]] = field(default_factory=dict)
    code: str = ""
    released_code: str | None = None
    code_changed: bool = False
    noise_key: str | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)
    working_folder: str | None = None
    revisions: Mapping[str, str] = field(default_factory=dict)
    faults: Sequence[str] = ()

    def differences_from(self, stored: Self) -> list[str]:
        """Describe, for the user, each change that makes this a different run from the stored one.

        More rounds are no such change. Changed data is reported only if the settings agree.
        """
        old, new = computed_settings(stored.config), computed_settings(self.config)
        differences = []
        for key in {**old, **new}:
            was, now = old.get(key, NEUTRAL.get(key)), new.get(key, NEUTRAL.get(key))
            if was == now or key in BY_CONTENT:
                continue
            if key not in EXTENDABLE or not isinstance(was, int):
                differences.append(f"{key} was {_as_json(was)}, and is now {_as_json(now)}")
            elif new[key] < was:
                differences.append(f"{key} was {was}, and is now {now}; it can only be raised")
        if differences or not self.content:  # it has no checksums until the data is read
            return differences
        return [
            f"the {name} changed"
            for name in {**stored.content, **self.content}
            if stored.content.get(name) != self.content.get(name)
        ]

    def has_code_of(self, stored: Self) -> bool:
        """Tell whether the user's own code is the same as when the stored run recorded it."""
        return stored.code in (self.code, self.released_code)

    def extends(self, stored: Self) -> bool:
        """Tell whether this command gives the stored run more rounds, of a kind that it uses."""
        return any(key in self.totals for key in self._raised_keys(stored))

    def warnings_on_continuing(self, stored: Self) -> Iterator[str]:
        """List what the user should know when this command continues or reuses the stored run."""
        for name, now in self.environment.items():
            was = stored.environment.get(name, now)
            if was != now and name != "decoding":
                yield f"This run began with {name} {was} and now has {now}, so its bits may differ."
        if self.config.get("label") not in (None, stored.config.get("label")):
            yield "A run that has finished keeps its label. To change it, edit its config.yaml."
        raised = self._raised_keys(stored)
        for key in raised:
            if key not in self.totals:
                used_keys = " and ".join(self.totals)
                yield f"Raising {key} changes nothing: this run's length is set by {used_keys}."
        # Only the first raised key matters: after a longer search, retraining starts anew.
        schedules = next((self.totals[key] for key in raised if key in self.totals), ())
        for schedule in schedules:
            yield (
                f"{schedule} depends on the number of rounds. Rounds that have run followed the "
                "shorter schedule, so the result will differ from that of a new run of this length."
            )

    def continuing(self, stored: Self) -> Self:
        """Return the identity that the folder records once this command continues the stored run.

        It keeps the environment and the origin that the run began with, and notes changed code.
        """
        return replace(
            self,
            environment=stored.environment,
            code_changed=stored.code_changed or not self.has_code_of(stored),
            origin=stored.origin or self.origin,
        )

    def _raised_keys(self, stored: Self) -> list[str]:
        """List the keys of the numbers of rounds that differ from the stored run's."""
        old, new = flattened(stored.config), flattened(self.config)
        return [key for key in EXTENDABLE if old.get(key) != new.get(key)]


def _as_json(value: Any) -> str:
    """Format a setting's value for a message."""
    return json.dumps(value, ensure_ascii=False, default=str)
