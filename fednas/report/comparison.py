"""Which runs make a row, and which rows may share a table."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fednas.errors import FedNASError
from fednas.report import naming
from fednas.report.method import Method
from fednas.report.trial import BALANCED, PLAIN, Trial, is_among
from fednas.store.identity import BY_CONTENT, NEUTRAL
from fednas.store.stored import StoredRun


@dataclass
class Comparison:
    """Methods that had the same test images, seed by seed."""

    methods: list[Method]
    title: str = ""
    heading: str = ""  # only what tells it from the report's other tables
    against: Method | None = None

    @property
    def scored(self) -> list[Method]:
        return [method for method in self.methods if method.scored]

    @property
    def reference(self) -> Method:
        """The row that the others are compared with."""
        return self.against or (self.scored or self.methods)[0]

    @property
    def trials(self) -> list[Trial]:
        return [trial for method in self.methods for trial in method.trials]

    @property
    def example(self) -> Trial:
        """The run whose clients are shown: each seed has its own partition."""
        return (self.reference.scored or self.trials)[0]

    @property
    def measure(self) -> str:
        """Plain accuracy would reward the row that neglects rare classes."""
        return BALANCED if any(each.first.measure == BALANCED for each in self.methods) else PLAIN

    @property
    def score(self) -> str:
        return f"test_{self.measure}"

    @property
    def score_name(self) -> str:
        return "Balanced accuracy" if self.measure == BALANCED else "Test accuracy"

    @property
    def has_curves(self) -> bool:
        return any(len(method.scored[0].tested) > 1 for method in self.scored)

    def admits(self, method: Method) -> bool:
        # A mean over clients and a score on pooled images are not the same measure.
        return (
            method.first.personalized == self.methods[0].first.personalized
            and bool(_shared_seeds([method, *self.methods]))
            and all(_agree(each.by_seed.values(), method.trials) for each in self.methods)
        )


def compare(
    runs: Sequence[StoredRun],
    against: str | None = None,
    tune: Sequence[str] = (),
    apart: Sequence[str] = (),
) -> list[Comparison]:
    if not runs:
        raise FedNASError("A report needs a run. Give the folder of one that has ended.")
    trials = [Trial.of(run, tune, apart) for run in runs]
    _refuse_bad_keys(trials, tune, apart)
    tables: list[Comparison] = []
    for method in sorted(_methods(trials), key=lambda method: -len(method.by_seed)):
        if home := next((each for each in tables if each.admits(method)), None):
            home.methods.append(method)
        else:
            tables.append(Comparison([method]))
    tables.sort(key=lambda each: (naming.setting(each.trials), each.trials[0].run.folder))
    naming.label_and_sort([each.methods for each in tables])
    for table, names in zip(tables, naming.titles([each.trials for each in tables]), strict=True):
        table.title, table.heading = names
        table.against = _row_named(table, against) if against else None
        for method in table.scored:  # each seed has its own splits, and some are easier
            method.scored = [method.by_seed[seed] for seed in _shared_seeds(table.scored)]
    if against and not any(each.against for each in tables):
        rows = [f"{n} {m.label}" for each in tables for n, m in enumerate(each.methods, 1)]
        raise FedNASError(
            f"--against {against!r} names no one row with a result. Give a row's number, "
            f"or the start of its label: {'; '.join(rows)}."
        )
    return tables


def _refuse_bad_keys(trials: Sequence[Trial], tune: Sequence[str], apart: Sequence[str]) -> None:
    known = {*NEUTRAL, *(key for trial in trials for key in trial.settings)}
    for key in (*tune, *apart):
        if not any(is_among(each, [key]) for each in known):
            raise FedNASError(f"No run has a setting {key!r}. Use a key of its config.yaml.")
    fixed = "seed", "select", "mode.name", *BY_CONTENT, *apart
    for key in tune:
        if any(is_among(each, [key]) for each in fixed):
            raise FedNASError(f"Validation cannot choose {key} here. Remove --tune {key}.")


def _row_named(comparison: Comparison, name: str) -> Method | None:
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
        group = next((each for each in groups if _agree(each, [trial])), None)
        if group is None:
            groups.append(group := [])
        group.append(trial)
    return [Method(group) for groups in alike.values() for group in groups]


def _shared_seeds(methods: Sequence[Method]) -> list[int]:
    return sorted(set.intersection(*(set(method.by_seed) for method in methods)))


def _agree(ours: Iterable[Trial], theirs: Sequence[Trial]) -> bool:
    return all(_same_test(a, b) for a in ours for b in theirs if a.seed == b.seed)


def _same_test(one: Trial, other: Trial) -> bool:
    if one.results["splits_sha256"] == other.results["splits_sha256"]:
        return True
    images, others = (each.results.get("test_images_sha256") for each in (one, other))
    # A dataset's own test set is the same under every partition, and those are other problems.
    return bool(images) and images == others and naming.clients(one) == naming.clients(other)
