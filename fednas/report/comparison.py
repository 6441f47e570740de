"""Groups stored runs into methods, and methods into comparisons.

A trial is one stored run. A method is all trials that differ only in their seed and in tuned
hyperparameters, and makes one row of a table. A comparison is the methods that had the same test
images, so that their scores can share a table.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fednas.errors import FedNASError
from fednas.report import naming
from fednas.report.method_runs import MethodRuns
from fednas.report.score_names import BALANCED, PLAIN, SCORE_NAMES
from fednas.report.trial import Trial, matches_any
from fednas.store.identity import BY_CONTENT, NEUTRAL
from fednas.store.stored import StoredRun


@dataclass
class Comparison:
    """Methods that had the same test images, seed by seed."""

    methods: list[MethodRuns]
    title: str = ""  # describes the data and the clients
    heading: str = ""  # a short title, with only what differs from the report's other comparisons
    against: MethodRuns | None = None  # the reference row, if the user named one

    @property
    def scored(self) -> list[MethodRuns]:
        """The methods that have a score, which one whose chosen settings failed does not."""
        return [method for method in self.methods if method.scored]

    @property
    def reference(self) -> MethodRuns:
        """The method that the others are compared with: the user's, or the first with a score."""
        if self.against:
            return self.against
        return self.scored[0] if self.scored else self.methods[0]

    @property
    def trials(self) -> list[Trial]:
        """The runs of all methods, at all settings and seeds."""
        return [trial for method in self.methods for trial in method.trials]

    @property
    def example(self) -> Trial:
        """The one run whose clients are shown, since each seed divides the data differently."""
        return self.reference.scored[0] if self.reference.scored else self.trials[0]

    @property
    def measure(self) -> str:
        """The kind of accuracy that is compared: `BALANCED` if any method aims at it.

        Plain accuracy would then reward the method that neglects rare classes.
        """
        is_balanced = any(method.first.measure == BALANCED for method in self.methods)
        return BALANCED if is_balanced else PLAIN

    @property
    def score_key(self) -> str:
        """The key in results.json of the test score that is compared."""
        return f"test_{self.measure}"

    @property
    def score_name(self) -> str:
        """The heading of the test score that is compared."""
        return SCORE_NAMES[self.score_key]

    @property
    def has_curves(self) -> bool:
        """Whether any method was tested in more than one round, so that a curve can be drawn."""
        return any(len(method.scored[0].tested_rounds) > 1 for method in self.scored)

    def can_include(self, method: MethodRuns) -> bool:
        """Tell whether a further method has the same kind of score, seeds and test images."""
        # A mean over clients and a score on the pooled images are not the same measure.
        return (
            method.first.personalized == self.methods[0].first.personalized
            and bool(_shared_seeds([method, *self.methods]))
            and all(_tests_match(other.by_seed.values(), method.trials) for other in self.methods)
        )


def compare(
    runs: Sequence[StoredRun],
    against: str | None = None,
    tune: Sequence[str] = (),
    apart: Sequence[str] = (),
) -> list[Comparison]:
    """Group runs into labelled methods, and those into as few comparisons as possible.

    Args:
        runs: Runs that have ended.
        against: The reference row: its number from 1, or the start of its label.
        tune: Keys of settings that validation should choose, beside the usual hyperparameters.
        apart: Keys of hyperparameters whose every value should be a row of its own.
    """
    if not runs:
        raise FedNASError("A report needs a run. Give the folder of one that has ended.")
    trials = [Trial.of(run, tune, apart) for run in runs]
    _check_keys(trials, tune, apart)
    comparisons = _group_into_comparisons(_group_into_methods(trials))
    naming.label_and_sort([comparison.methods for comparison in comparisons])
    titles = naming.make_titles([comparison.trials for comparison in comparisons])
    for comparison, (title, heading) in zip(comparisons, titles, strict=True):
        comparison.title, comparison.heading = title, heading
        comparison.against = _find_row(comparison, against) if against else None
        # Means count only the seeds that all rows have, since some seeds' splits are easier.
        for method in comparison.scored:
            method.scored = [method.by_seed[seed] for seed in _shared_seeds(comparison.scored)]
    if against and not any(comparison.against for comparison in comparisons):
        rows = [
            f"{number} {method.label}"
            for comparison in comparisons
            for number, method in enumerate(comparison.methods, 1)
        ]
        raise FedNASError(
            f"--against {against!r} does not match exactly one row that has a score. Give a row's "
            f"number, or the start of its label: {'; '.join(rows)}."
        )
    return comparisons


def _check_keys(trials: Sequence[Trial], tune: Sequence[str], apart: Sequence[str]) -> None:
    """Refuse keys given with --tune or --apart that no run has, or that cannot be tuned."""
    known_keys = {*NEUTRAL, *(key for trial in trials for key in trial.settings)}
    for key in (*tune, *apart):
        if not any(matches_any(known, [key]) for known in known_keys):
            raise FedNASError(f"No run has a setting {key!r}. Use a key of its config.yaml.")
    fixed_keys = "seed", "select", "mode.name", *BY_CONTENT, *apart
    for key in tune:
        if any(matches_any(fixed, [key]) for fixed in fixed_keys):
            raise FedNASError(f"Validation cannot choose {key} here. Remove --tune {key}.")


def _find_row(comparison: Comparison, name: str) -> MethodRuns | None:
    """Find the one scored method with that row number, label or start of a label, if any."""
    numbered = enumerate(comparison.methods, 1)
    matches = [method for number, method in numbered if name in (str(number), method.label)]
    if not matches:
        start = name.lower()
        matches = [row for row in comparison.methods if row.label.lower().startswith(start)]
    return matches[0] if len(matches) == 1 and matches[0].scored else None


def _group_into_methods(trials: Sequence[Trial]) -> list[MethodRuns]:
    """Group trials that have the same data, the same untuned settings and matching test images."""
    groups_by_settings: dict[str, list[list[Trial]]] = {}
    for trial in trials:
        key = json.dumps([trial.results["data_sha256"], trial.method_settings], sort_keys=True)
        groups = groups_by_settings.setdefault(key, [])
        for group in groups:
            if _tests_match(group, [trial]):
                group.append(trial)
                break
        else:
            groups.append([trial])
    return [MethodRuns(group) for groups in groups_by_settings.values() for group in groups]


def _group_into_comparisons(methods: Sequence[MethodRuns]) -> list[Comparison]:
    """Put each method in the first comparison that it fits, those with the most seeds first."""
    comparisons: list[Comparison] = []
    for method in sorted(methods, key=lambda method: -len(method.by_seed)):
        for comparison in comparisons:
            if comparison.can_include(method):
                comparison.methods.append(method)
                break
        else:
            comparisons.append(Comparison([method]))

    def sort_key(comparison: Comparison) -> tuple[object, ...]:
        first = comparison.trials[0]
        return naming.describe_problem(first), first.run.folder

    return sorted(comparisons, key=sort_key)


def _shared_seeds(methods: Sequence[MethodRuns]) -> list[int]:
    """List the seeds on which all the methods ran with their chosen settings."""
    return sorted(set.intersection(*(set(method.by_seed) for method in methods)))


def _tests_match(trials: Iterable[Trial], others: Sequence[Trial]) -> bool:
    """Tell whether two groups of trials had the same test images wherever they share a seed."""
    return all(
        trial.seed != other.seed or _has_same_test(trial, other)
        for trial in trials
        for other in others
    )


def _has_same_test(trial: Trial, other: Trial) -> bool:
    """Tell whether two trials were tested on the same images, with the same kind of clients."""
    if trial.results["splits_sha256"] == other.results["splits_sha256"]:
        return True
    # The splits' checksum also changes with the images' size, and this one does not.
    images_sha256 = trial.results.get("test_images_sha256")
    if not images_sha256 or images_sha256 != other.results.get("test_images_sha256"):
        return False
    # A dataset's own test set is the same under every partition, but those are other problems.
    return naming.describe_clients(trial) == naming.describe_clients(other)
