"""A row of the comparison: the runs that differ only in seed and in tuned settings."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from fednas.report.trial import RATES, Trial
from fednas.store.identity import NEUTRAL

Point = tuple[Any, ...]  # a value for each of a method's `keys`


def over_seeds(name: str, values: Iterable[float | None]) -> dict[str, float | None]:
    """The mean, and the sample standard deviation."""
    known = [value for value in values if value is not None]
    deviation = stdev(known) if len(known) > 1 else None
    return {name: fmean(known) if known else None, f"{name}_deviation": deviation}


class Method:
    def __init__(self, trials: Sequence[Trial]) -> None:
        self.label, self.first = "", trials[0]
        idle = (*RATES, *(() if self.first.searches else ("alpha_lr",)))
        keys = sorted({key for trial in trials for key in trial.tuned if "_target_" not in key})
        self.varied = [k for k in keys if k not in idle and len({_value(t, k) for t in trials}) > 1]
        self.keys = [*self.first.used("lr"), *self.varied]
        self.grid: dict[Point, dict[int, Trial]] = {}  # then by seed
        self.repeats: list[tuple[Trial, Trial]] = []  # with the one that counts
        for trial in sorted(trials, key=self._rising):
            by_seed = self.grid.setdefault(tuple(_value(trial, key) for key in self.keys), {})
            if (counted := by_seed.setdefault(trial.seed, trial)) is not trial:
                self.repeats.append((trial, counted))
        self.trials = [trial for by_seed in self.grid.values() for trial in by_seed.values()]

        # A seed that only some settings have would favour or burden them.
        counts = Counter(trial.seed for trial in self.trials)
        commonest = max(sorted(counts), key=counts.__getitem__)
        self.contenders = [point for point, by_seed in self.grid.items() if commonest in by_seed]
        self.tuning_seeds = set.intersection(*(set(self.grid[each]) for each in self.contenders))
        self.chosen = max(self.contenders, key=self._merit)  # of equals, the smallest

        self.by_seed = self.grid[self.chosen]
        self.typical = next(iter(self.by_seed.values()))
        self.failures = [trial for trial in self.by_seed.values() if trial.failed]
        # The runs behind its means. A mean of the seeds that survived would flatter the row.
        self.scored = [] if self.failures else list(self.by_seed.values())

    def _rising(self, trial: Trial) -> tuple[Any, ...]:
        values = (_value(trial, key) for key in self.keys)
        return [(isinstance(value, str), value) for value in values], trial.seed

    def _merit(self, point: Point) -> tuple[int, float]:
        """On how many tuning seeds it finished, and its mean validation score there."""
        trials = (self.grid[point][seed] for seed in sorted(self.tuning_seeds))
        scores = [trial.results[f"val_{trial.measure}"] for trial in trials if not trial.failed]
        scores = [score for score in scores if score is not None]  # small sites withhold theirs
        return len(scores), fmean(scores or [0])

    def assignments(self, trial: Trial, keys: Sequence[str] | None = None) -> str:
        pairs = ((key, _value(trial, key)) for key in (self.keys if keys is None else keys))
        return ", ".join(f"{key}={v if isinstance(v, str) else f'{v:g}'}" for key, v in pairs)

    def summary(self, result: str) -> dict[str, Any]:
        return over_seeds(result, (trial.results.get(result) for trial in self.scored))

    def mean(self, result: str) -> Any:
        return self.summary(result)[result]

    @property
    def privacy(self) -> dict[str, float]:
        """No ε covers a choice among settings, since validation scores have no noise."""
        results = self.typical.results
        holds = results.get("epsilon") and len(self.contenders) == 1
        value = results.get("epsilon") or results.get("nominal_epsilon")
        return {"epsilon" if holds else "nominal_epsilon": value} if value else {}


def _value(trial: Trial, key: str) -> Any:
    """Whatever is no number becomes its text."""
    value = trial.settings.get(key, NEUTRAL.get(key))
    return value if type(value) in (int, float, str) else json.dumps(value)
