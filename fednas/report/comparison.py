"""Which runs make a row, and which rows may share a table."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fednas.errors import FedNASError
from fednas.report import naming
from fednas.report.method import Method
from fednas.report.trial import Trial
from fednas.store.stored import StoredRun


@dataclass
class Comparison:
    """Methods that had the same images in the same splits, seed by seed."""

    methods: list[Method]
    title: str = ""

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


def compare(runs: Sequence[StoredRun]) -> list[Comparison]:
    if not runs:
        raise FedNASError("A report needs a run. Give the folder of one that has ended.")
    comparisons: list[Comparison] = []
    # Those with the most seeds first, as they join up the others.
    for method in sorted(_methods(runs), key=lambda method: -len(method.splits)):
        if home := next((each for each in comparisons if each.admits(method)), None):
            home.methods.append(method)
        else:
            comparisons.append(Comparison([method]))
    for comparison in comparisons:
        naming.label_and_sort(comparison.methods)
    comparisons.sort(key=lambda each: (naming.setting(each.first), each.first.run.folder))
    titles = naming.titles([each.trials for each in comparisons])
    return [Comparison(each.methods, t) for each, t in zip(comparisons, titles, strict=True)]


def _methods(runs: Sequence[StoredRun]) -> list[Method]:
    alike: dict[str, list[Method]] = {}
    for trial in map(Trial.of, runs):
        key = json.dumps([trial.results["data_sha256"], trial.method_settings], sort_keys=True)
        methods, splits = alike.setdefault(key, []), {trial.seed: trial.results["splits_sha256"]}
        method = next((each for each in methods if _agree(each.splits, splits)), None)
        if method is None:
            methods.append(method := Method())
        method.add(trial)
    return [method for methods in alike.values() for method in methods]


def _agree(ours: Mapping[int, str], theirs: Mapping[int, str]) -> bool:
    """The splits' checksum covers the data too."""
    return all(ours[seed] == theirs[seed] for seed in ours.keys() & theirs.keys())
