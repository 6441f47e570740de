"""Tables to look things up in: settings, clients, classes and runs."""

from collections.abc import Iterator
from typing import Any

from fednas.report import naming
from fednas.report.cell_text import percent, whole
from fednas.report.comparison import Comparison
from fednas.report.table_formats import Column, Table
from fednas.report.trial import Trial
from fednas.store.identity import NEUTRAL


def by_phase(trial: Trial, key: str) -> dict[str, Any]:
    """The first phase's value under the plain name, whether it searches or only retrains."""
    values = (trial.settings[each] for each in trial.used(key))
    return dict(zip((key, f"retrain_{key}"), values, strict=False))


def tables(comparison: Comparison) -> Iterator[Table]:
    yield _settings(comparison)
    example = comparison.example
    runs = {method.label: method.scored[0] for method in comparison.scored}
    scores = [Column(label, label, percent) for label in runs]

    records = [
        {"client": name}
        | {split: client[split] for split in ("train", "val", "test")}
        | {label: run.clients.get(name, {}).get(comparison.score) for label, run in runs.items()}
        for name, client in example.clients.items()
    ]
    splits = {"train": "Training", "val": "Validation", "test": "Test"}
    columns = [Column("client", "Client"), *(Column(*each, whole) for each in splits.items())]
    title = f"Each client's images and {comparison.score_name.lower()}, on seed {example.seed}"
    yield Table("clients", title, records, [*columns, *scores])

    recalls = {
        label: its for label, run in runs.items() if (its := run.results.get("class_recall"))
    }
    records = [
        {"class": name} | {label: recall[at] for label, recall in recalls.items()}
        for at, name in enumerate(example.results["classes"] if recalls else ())
    ]
    title = f"Each class's test recall, on seed {example.seed}"
    yield Table("classes", title, records, [Column("class", "Class"), *scores])
    yield _runs(comparison)


def _settings(comparison: Comparison) -> Table:
    facts = {m.label: m.typical.method_settings | m.typical.tuned for m in comparison.methods}
    records = [
        {"Setting": key}
        | {
            label: naming.value_text(its, key)
            for label, its in facts.items()
            if key in NEUTRAL | its
        }
        for key in naming.differing(list(facts.values()))
        if not key.endswith("._target_")
    ]
    columns = [Column(name, name) for name in ("Setting", *facts)]
    return Table("settings", "Settings that differ between the methods", records, columns)


def _runs(comparison: Comparison) -> Table:
    copied = ("status", "selected_round", "val_accuracy", "test_accuracy")
    records = [
        {
            "method": method.label,
            "folder": str(trial.run.folder),
            "in_table": trial in method.scored,
        }
        | by_phase(trial, "lr")
        | {"seed": trial.seed}
        | {name: trial.results[name] for name in copied}
        | {"also_tuned": method.assignments(trial, method.varied) or None}
        | {
            key: trial.results.get(key)
            for key in ("val_balanced_accuracy", "test_balanced_accuracy")
        }
        for method in comparison.methods
        for trial in method.trials
    ]
    words = {"method": "Method", "folder": "Folder", "status": "Status", "in_table": "In the table"}
    words |= {"lr": "lr", "retrain_lr": "Retraining lr", "also_tuned": "Also tuned", "seed": "Seed"}
    columns = [
        *(Column(*each) for each in words.items()),
        Column("selected_round", "Round", whole),
        Column(f"val_{comparison.measure}", "Validation", percent),
        Column(comparison.score, comparison.score_name, percent),
    ]
    return Table("runs", "Every run", records, columns)
