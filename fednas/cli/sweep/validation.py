"""Hydra composes every job of a sweep before it starts the first, at a fifth of a second each."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from hydra.plugins.sweeper import Sweeper

_validate_all = Sweeper.validate_batch_is_legal


@contextmanager
def validating_few() -> Iterator[None]:
    """Hydra has no setting for this, and its `max_batch_size` would keep jobs from overlapping."""
    sweeper: Any = Sweeper
    before, sweeper.validate_batch_is_legal = sweeper.validate_batch_is_legal, _validate
    try:
        yield
    finally:
        sweeper.validate_batch_is_legal = before


def _validate(sweeper: Any, jobs: Sequence[Sequence[str]]) -> None:
    """Composing fails on a key or on a group's choice, and never on a plain value.

    So one job stands for all that have the same choices.
    """

    @cache
    def is_group(key: str) -> bool:
        group = key.lstrip("+~").partition("@")[0]
        return bool(sweeper.hydra_context.config_loader.get_group_options(group))

    by_choices = {
        tuple(each for each in job if is_group(each.partition("=")[0])): job for job in jobs
    }
    _validate_all(sweeper, list(by_choices.values()))
