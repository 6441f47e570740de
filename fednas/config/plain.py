"""The settings that can be checked without torch, so that a bad value is refused at once."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator

from fednas.errors import FedNASError
from fednas.learners.training import Training
from fednas.options import BelowOne, Count, CountOrZero, NonNegative, Positive

PLAIN_REASONS = {
    **dict.fromkeys(("int_parsing", "int_from_float", "int_type"), "should be a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "should be a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "should be true or false"),
    "tuple_type": "should be a list, written as [a,b]",
    "model_type": "is a group of settings; set its keys one by one",
}


class PlainSettings(Training):
    seed: CountOrZero
    clients_per_round: Count | None
    client_dropout: BelowOne = 0.0
    unseen_clients: BelowOne | tuple[str, ...] = 0.0  # a share, or their names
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
    def _in_one_order(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(entries)))

    @classmethod
    def checked(cls, config: Any) -> Self:
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            raise FedNASError(_explained(error)) from None


def refuse_bad_values(config: Mapping[str, Any]) -> None:
    keys = config.keys() & PlainSettings.model_fields.keys() - {"callbacks"}  # those name code
    PlainSettings.checked({key: config[key] for key in keys})


def _explained(error: ValidationError) -> str:
    lines: dict[str, str] = {}
    for fault in error.errors():
        # A union reports once for each member, under a name such as `tuple[int, int]`.
        parts = [p for p in fault["loc"] if isinstance(p, str) and p.isidentifier()]
        key = ".".join(part for part in parts if part not in ("int", "str", "float"))
        reason = fault["msg"].removeprefix("Value error, ")
        reason = re.sub(r"^(Input|String) should", "should", reason)
        reason = PLAIN_REASONS.get(fault["type"], reason)
        if fault["type"] == "extra_forbidden":
            line = f"{key} is not a setting. Remove it; --cfg job lists the settings."
        elif fault["type"] == "missing":
            line = f"{key} is missing. Give it a value."
        elif isinstance(fault["input"], dict):
            line = f"{key}: {reason}."
        else:
            line = f"{key}={fault['input']!s:.80}: {reason}."
        lines.setdefault(key, line)
    return "\n".join(lines.values())
