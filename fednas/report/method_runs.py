"""One row of a comparison: all runs of one method, and the best of the settings that they tried.

A trial is one stored run. The trials of one method differ only in their seed and in their tuned
settings, which are hyperparameters such as the learning rate. A grid point is one combination of
values for those. The best grid point is chosen by validation score, never by test score.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from fednas.report.trial import LEARNING_RATES, Trial
from fednas.store.identity import NEUTRAL

GridPoint = tuple[Any, ...]  # a value for each of a method's `tuned_keys`


def mean_and_deviation(name: str, values: Iterable[float | None]) -> dict[str, float | None]:
    """Return the mean as `name`, and the sample standard deviation as `name_deviation`.

    Values of None are ignored. A statistic that too few values remain for is None.
    """
    known = [value for value in values if value is not None]
    deviation = stdev(known) if len(known) > 1 else None
    return {name: fmean(known) if known else None, f"{name}_deviation": deviation}


class MethodRuns:
    """All trials of one method, grouped by grid point and seed."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        """Group one method's trials, and choose the grid point with the best validation score."""
        self.label = ""  # set by `naming.label_and_sort`, which sees the other rows too
        self.first = trials[0]
        self.varied_keys = _varied_keys(trials)  # the tuned keys other than the learning rates
        self.tuned_keys = [*self.first.effective_keys("lr"), *self.varied_keys]

        self.grid: dict[GridPoint, dict[int, Trial]] = {}  # by grid point, and then by seed
        self.repeats: list[tuple[Trial, Trial]] = []  # each duplicate, with the trial that counts
        for trial in sorted(trials, key=self._sort_key):
            by_seed = self.grid.setdefault(self._grid_point(trial), {})
            if trial.seed in by_seed:
                self.repeats.append((trial, by_seed[trial.seed]))
            else:
                by_seed[trial.seed] = trial
        self.trials = [trial for by_seed in self.grid.values() for trial in by_seed.values()]

        # Grid points compete only on seeds that they all have, since some splits are easier.
        seed_counts = Counter(trial.seed for trial in self.trials)
        commonest_seed = max(sorted(seed_counts), key=seed_counts.__getitem__)
        self.contenders = [point for point in self.grid if commonest_seed in self.grid[point]]
        self.tuning_seeds = set.intersection(*(set(self.grid[point]) for point in self.contenders))
        self.chosen = max(self.contenders, key=self._validation_rank)  # a tie goes to the smallest

        self.by_seed = self.grid[self.chosen]  # the trials at the chosen grid point
        self.typical = next(iter(self.by_seed.values()))  # the one with the lowest seed
        self.failures = [trial for trial in self.by_seed.values() if trial.failed]
        # The trials behind the row's means. A mean of only the surviving seeds would flatter it.
        self.scored = [] if self.failures else list(self.by_seed.values())

    def _grid_point(self, trial: Trial) -> GridPoint:
        """Return the trial's values of this method's tuned settings."""
        return tuple(_setting_value(trial, key) for key in self.tuned_keys)

    def _sort_key(self, trial: Trial) -> tuple[Any, ...]:
        """Order trials by their tuned values, with numbers before text, and then by seed."""
        return [(isinstance(value, str), value) for value in self._grid_point(trial)], trial.seed

    def _validation_rank(self, point: GridPoint) -> tuple[int, float]:
        """Rank a grid point by its number of validation scores on shared seeds, then their mean."""
        trials = (self.grid[point][seed] for seed in sorted(self.tuning_seeds))
        scores = [trial.results[f"val_{trial.measure}"] for trial in trials if not trial.failed]
        scores = [score for score in scores if score is not None]  # small sites withhold theirs
        return len(scores), fmean(scores) if scores else 0.0

    def describe_settings(self, trial: Trial, keys: Sequence[str] | None = None) -> str:
        """Format a trial's settings as "lr=0.1, momentum=0.9", by default all the tuned ones."""
        parts = []
        for key in self.tuned_keys if keys is None else keys:
            value = _setting_value(trial, key)
            parts.append(f"{key}={value}" if isinstance(value, str) else f"{key}={value:g}")
        return ", ".join(parts)

    def summarize(self, key: str) -> dict[str, Any]:
        """Return a result's mean and deviation over seeds, as `key` and `key_deviation`."""
        return mean_and_deviation(key, (trial.results.get(key) for trial in self.scored))

    def mean(self, key: str) -> Any:
        """Return the mean over seeds of that key of results.json, or None if no run has it."""
        return self.summarize(key)[key]

    @property
    def privacy(self) -> dict[str, float]:
        """The row's differential-privacy ε, under "epsilon" or "nominal_epsilon". Empty without.

        A nominal ε guarantees nothing. An ε becomes nominal if the row chose among settings,
        because the validation scores that chose have no noise.
        """
        results = self.typical.results
        if results.get("epsilon") and len(self.contenders) == 1:
            return {"epsilon": results["epsilon"]}
        nominal = results.get("epsilon") or results.get("nominal_epsilon")
        return {"nominal_epsilon": nominal} if nominal else {}


def _varied_keys(trials: Sequence[Trial]) -> list[str]:
    """List the tuned settings whose values differ among the trials, except the learning rates."""
    ignored = set(LEARNING_RATES)
    if not trials[0].trains_alpha:
        ignored.add("alpha_lr")
    tuned_keys = {key for trial in trials for key in trial.tuned} - ignored
    return [
        key
        for key in sorted(tuned_keys)
        if "_target_" not in key and len({_setting_value(trial, key) for trial in trials}) > 1
    ]


def _setting_value(trial: Trial, key: str) -> Any:
    """Return a setting as a number or as text, so that it can be hashed and sorted."""
    value = trial.settings.get(key, NEUTRAL.get(key))
    return value if type(value) in (int, float, str) else json.dumps(value)
