"""Which runs make a row, and which rows may share a table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fednas.errors import FedNASError
from fednas.report import naming
from fednas.report.method import Method, point_of
from fednas.report.options import DEFAULTS, ReportOptions, is_among
from fednas.report.trial import Trial
from fednas.store.identity import BY_CONTENT, NEUTRAL
from fednas.store.stored import StoredRun


@dataclass
class Comparison:
    """Methods that had the same images in the same splits, seed by seed."""

    methods: list[Method]
    title: str = ""
    against: Method | None = None

    @property
    def reference(self) -> Method | None:
        """The row that the others are compared with."""
        return self.against or next(iter(self.scored), None)

    @property
    def first(self) -> Trial:
        return self.methods[0].first

    @property
    def scored(self) -> list[Method]:
        return [method for method in self.methods if method.scored]

    @property
    def trials(self) -> list[Trial]:
        return [trial for method in self.methods for trial in method.trials]

    @property
    def example(self) -> Trial:
        """The run whose clients are shown: each seed has its own partition."""
        trials = [trial for method in self.scored for trial in method.scored] or self.trials
        return min(trials, key=lambda trial: trial.seed)

    def admits(self, method: Method) -> bool:
        ours, theirs = self.first, method.first
        # A mean over clients and a score on pooled images are not the same measure.
        if ours.personalized != theirs.personalized:
            return False
        shares_a_seed = any(each.splits.keys() & method.splits.keys() for each in self.methods)
        return shares_a_seed and all(_agree(each.splits, method.splits) for each in self.methods)


def compare(runs: Sequence[StoredRun], options: ReportOptions = DEFAULTS) -> list[Comparison]:
    if not runs:
        raise FedNASError("A report needs a run. Give the folder of one that has ended.")
    trials = [Trial.of(run, options) for run in runs]
    _refuse_bad_keys(trials, options)
    comparisons: list[Comparison] = []
    # Those with the most seeds first, as they join up the others.
    for method in sorted(_methods(trials), key=lambda method: -len(method.splits)):
        if home := next((each for each in comparisons if each.admits(method)), None):
            home.methods.append(method)
        else:
            comparisons.append(Comparison([method]))
    for comparison in comparisons:
        naming.label_and_sort(comparison.methods)
    comparisons.sort(key=lambda each: (naming.setting(each.first), each.first.run.folder))
    titles = naming.titles([each.trials for each in comparisons])
    for comparison, title in zip(comparisons, titles, strict=True):
        comparison.title, comparison.against = title, _row_named(comparison, options.against)
    if options.against and not any(each.against for each in comparisons):
        rows = [f"{n} {m.label}" for each in comparisons for n, m in enumerate(each.methods, 1)]
        raise FedNASError(
            f"--against {options.against!r} names no one row with a result. Give a row's number, "
            f"or the start of its label: {'; '.join(rows)}."
        )
    return comparisons


def _refuse_bad_keys(trials: Sequence[Trial], options: ReportOptions) -> None:
    known = {*NEUTRAL, *(key for trial in trials for key in trial.settings)}
    for key in (*options.tune, *options.apart):
        if not any(is_among(each, [key]) for each in known):
            raise FedNASError(f"No run has a setting {key!r}. Use a key of its config.yaml.")
    for key in options.tune:
        if any(
            is_among(each, [key]) for each in ("seed", "mode.name", *BY_CONTENT, *options.apart)
        ):
            raise FedNASError(f"Validation cannot choose {key} here. Remove --tune {key}.")


def _row_named(comparison: Comparison, name: str | None) -> Method | None:
    if not name:
        return None
    numbered = enumerate(comparison.methods, 1)
    found = [method for n, method in numbered if name in (str(n), method.label)] or [
        method for method in comparison.methods if method.label.lower().startswith(name.lower())
    ]
    return found[0] if len(found) == 1 and found[0].scored else None


def _methods(trials: Sequence[Trial]) -> list[Method]:
    alike: dict[str, list[list[Trial]]] = {}
    for trial in trials:
        key = json.dumps([trial.results["data_sha256"], trial.method_settings], sort_keys=True)
        groups = alike.setdefault(key, [])
        group = next((each for each in groups if _agree(_splits(each), _splits([trial]))), None)
        if group is None:
            groups.append(group := [])
        group.append(trial)
    return [_method(group) for groups in alike.values() for group in groups]


def _method(trials: Sequence[Trial]) -> Method:
    keys = sorted({key for trial in trials for key in trial.constants if "_target_" not in key})
    varied = (key for key in keys if len({point_of(t, [key])[-1] for t in trials}) > 1)
    method = Method(varied=tuple(varied))
    for trial in trials:
        method.add(trial)
    return method


def _splits(trials: Sequence[Trial]) -> dict[int, str]:
    return {trial.seed: trial.results["splits_sha256"] for trial in trials}


def _agree(ours: Mapping[int, str], theirs: Mapping[int, str]) -> bool:
    """The splits' checksum covers the data too."""
    return all(ours[seed] == theirs[seed] for seed in ours.keys() & theirs.keys())
