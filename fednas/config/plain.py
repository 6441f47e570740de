"""The top-level settings that can be checked without importing torch.

That import takes seconds, and a bad value should be refused at once. A config here is the plain
dict that Hydra composed from `conf/` and the command line. docs/settings.md explains every key.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from fednas.errors import FedNASError
from fednas.learners.training import Training
from fednas.options import BelowOne, Count, CountOrZero, NonNegative, Positive

# Our words for some of pydantic's types of error.
PLAIN_REASONS = {
    **dict.fromkeys(("int_parsing", "int_from_float", "int_type"), "should be a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "should be a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "should be true or false"),
    "tuple_type": "should be a list, written as [a,b]",
    "model_type": "is a group of settings; set its keys one by one",
}


class PlainSettings(Training):
    """The training settings, and the other top-level keys that hold plain values."""

    seed: CountOrZero
    clients_per_round: Count | None
    client_dropout: BelowOne = 0.0
    unseen_clients: BelowOne | tuple[str, ...] = 0.0  # a share of the clients, or their names
    patience: Count | None = None
    max_seconds: Positive | None = None
    alpha_lr: NonNegative
    official_test: bool = False
    keep_better: bool = False
    pretrained: Annotated[bool | str, Field(union_mode="left_to_right")] = False
    closed_form_head: bool = False
    eval_every: Count
    select: Literal["accuracy", "balanced_accuracy", "last"]
    genotype: str | None
    secure_aggregation: bool = False

    device: str
    threads: Annotated[Count, Field(le=4096)]
    out: Annotated[str, Field(min_length=1)] | None
    label: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    overwrite: bool
    dry_run: bool
    report: bool

    @field_validator("keep_local")
    @classmethod
    def _sort_entries(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        """Sort `keep_local` and drop repeats, so that equal runs have equal settings."""
        return tuple(sorted(set(entries)))

    @classmethod
    def checked(cls, config: Any) -> Self:
        """Make the settings from a config, or raise a `FedNASError` that lists its bad values."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            raise FedNASError(_describe_problems(error)) from None


def refuse_bad_values(config: Mapping[str, Any]) -> None:
    """Raise a `FedNASError` if a config has a bad value for any key of `PlainSettings`."""
    plain_keys = PlainSettings.model_fields.keys() - {"callbacks"}  # checking those imports code
    PlainSettings.checked({key: config[key] for key in config.keys() & plain_keys})


def _describe_problems(error: ValidationError) -> str:
    """Rewrite pydantic's error as one line for each bad key, with its value and what would do."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        # A union reports once for each member, under a name such as `tuple[int, int]`.
        parts = [part for part in problem["loc"] if isinstance(part, str) and part.isidentifier()]
        key = ".".join(part for part in parts if part not in ("int", "str", "float"))
        reason = problem["msg"].removeprefix("Value error, ")
        reason = re.sub(r"^(Input|String) should", "should", reason)
        reason = PLAIN_REASONS.get(problem["type"], reason)
        if problem["type"] == "extra_forbidden":
            line = f"{key} is not a setting. Remove it; --cfg job lists the settings."
        elif problem["type"] == "missing":
            line = f"{key} is missing. Give it a value."
        elif isinstance(problem["input"], dict):
            line = f"{key}: {reason}."
        else:
            line = f"{key}={problem['input']!s:.80}: {reason}."
        lines.setdefault(key, line)
    return "\n".join(lines.values())
