"""A row of the comparison: the runs that differ only in seed and in tuned settings."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from fednas.report.trial import Trial
from fednas.store.identity import NEUTRAL

Rates = tuple[Any, ...]  # a learning rate for each phase, then a value for each of `Method.varied`


def point_of(trial: Trial, varied: Sequence[str]) -> Rates:
    """Whatever is no number becomes its text."""
    values = (trial.constants.get(key, NEUTRAL.get(key)) for key in varied)
    return *trial.rates, *(v if type(v) in (int, float, str) else json.dumps(v) for v in values)


def value_shown(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def _rising(rates: Rates) -> list[tuple[bool, Any]]:
    return [(isinstance(value, str), value) for value in rates]


@dataclass(eq=False)
class Method:
    grid: dict[Rates, dict[int, Trial]] = field(default_factory=dict)  # then by seed
    repeats: list[tuple[Trial, Trial]] = field(default_factory=list)  # and the one that counts
    label: str = ""
    varied: tuple[str, ...] = ()  # the tuned keys that differ between its runs, beside the rates

    def add(self, trial: Trial) -> None:
        counted = self.grid.setdefault(point_of(trial, self.varied), {}).setdefault(
            trial.seed, trial
        )
        if counted is not trial:
            self.repeats.append((trial, counted))

    @property
    def keys(self) -> tuple[str, ...]:
        return *self.first.rate_keys, *self.varied

    @property
    def tried(self) -> list[Rates]:
        return sorted(self.grid, key=_rising)

    def assignments(self, rates: Rates) -> list[str]:
        return [f"{key}={value_shown(value)}" for key, value in zip(self.keys, rates, strict=True)]

    @property
    def typical(self) -> Trial:
        """A run at the chosen settings."""
        return next(iter(self.grid[self.chosen].values()))

    @property
    def trials(self) -> list[Trial]:
        by_rate = (self.grid[rates] for rates in self.tried)
        return [by_seed[seed] for by_seed in by_rate for seed in sorted(by_seed)]

    @property
    def first(self) -> Trial:
        """Stands for what all the runs share."""
        return next(iter(next(iter(self.grid.values())).values()))

    @property
    def splits(self) -> dict[int, str]:
        return {trial.seed: trial.results["splits_sha256"] for trial in self.trials}

    @cached_property
    def contenders(self) -> list[Rates]:
        """The settings that can be compared: those run on the commonest seed, usually all."""
        counts = Counter(trial.seed for trial in self.trials)
        seed = max(sorted(counts), key=counts.__getitem__)
        return [rates for rates in self.tried if seed in self.grid[rates]]

    @cached_property
    def tuning_seeds(self) -> list[int]:
        """A seed that only some settings have would favour or burden them."""
        return sorted(set.intersection(*(set(self.grid[rates]) for rates in self.contenders)))

    def tuning_scores(self, rates: Rates) -> list[float]:
        """Validation scores on the tuning seeds. A run that diverged has none."""
        trials = (self.grid[rates][seed] for seed in self.tuning_seeds)
        return [trial.results[trial.criterion] for trial in trials if not trial.diverged]

    @cached_property
    def chosen(self) -> Rates:
        """The settings that diverged least, then scored best on validation, then are smallest."""

        def merit(rates: Rates) -> tuple[int, float]:
            scores = self.tuning_scores(rates)
            return len(scores), fmean(scores or [0])

        return max(self.contenders, key=merit)

    @cached_property
    def scored(self) -> list[Trial]:
        """The runs behind the row, by seed."""
        by_seed = self.grid[self.chosen]
        return [by_seed[seed] for seed in sorted(by_seed) if not by_seed[seed].diverged]

    def sweeps(self) -> Iterator[tuple[str, Any, dict[Any, Rates]]]:
        """Each key that was varied, its choice, and its grid with the others as chosen."""
        for at, key in enumerate(self.keys):
            line = {
                rates[at]: rates
                for rates in self.contenders
                if (*rates[:at], self.chosen[at], *rates[at + 1 :]) == self.chosen
            }
            if len(line) > 1:
                yield key, self.chosen[at], line

    def mean(self, result: str) -> float | None:
        values = self._values(result)
        return fmean(values) if values else None

    def deviation(self, result: str) -> float | None:
        """The sample standard deviation over seeds."""
        values = self._values(result)
        return stdev(values) if len(values) > 1 else None

    def _values(self, result: str) -> list[float]:
        values = (trial.results.get(result) for trial in self.scored)
        return [value for value in values if value is not None]
