"""A report's tables for looking things up: settings, clients, classes and runs.

A comparison is the methods that share a table, and a trial is one stored run of a method. The
tables of clients and classes show one seed, because each seed divides the data differently.
"""

from typing import Any

from fednas.report import naming
from fednas.report.cell_text import client_text, integer, percent, round_text
from fednas.report.comparison import Comparison
from fednas.report.method_runs import MethodRuns
from fednas.report.table_formats import Column, ReportTable, score_column
from fednas.report.trial import Trial
from fednas.store.identity import NEUTRAL  # the defaults of keys that old runs lack

SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}


def values_by_phase(trial: Trial, key: str) -> dict[str, Any]:
    """Return a setting such as "lr" as `key` for the first phase, and `retrain_key` for a second.

    The first phase may be a search or, in a run without one, the retraining itself.
    """
    values = (trial.settings[effective] for effective in trial.effective_keys(key))
    return dict(zip((key, f"retrain_{key}"), values, strict=False))


def tables(comparison: Comparison) -> list[ReportTable]:
    """Make the tables of a comparison's settings, clients, classes and runs."""
    return [
        _settings_table(comparison),
        _clients_table(comparison),
        _classes_table(comparison),
        _runs_table(comparison),
    ]


def _settings_table(comparison: Comparison) -> ReportTable:
    """Make a table with a column for each method, and a row for each setting that differs."""
    settings_by_method = {
        method.label: method.typical.method_settings | method.typical.tuned
        for method in comparison.methods
    }
    records = []
    for key in naming.differing_keys(list(settings_by_method.values())):
        if key.endswith("._target_"):
            continue
        record = {"Setting": key}
        for label, settings in settings_by_method.items():
            if key in settings or key in NEUTRAL:
                record[label] = naming.value_text(settings, key)
        records.append(record)
    columns = [Column(name, name) for name in ("Setting", *settings_by_method)]
    return ReportTable("settings", "Settings that differ between the methods", records, columns)


def _clients_table(comparison: Comparison) -> ReportTable:
    """Make a table of each client's image counts, and of its test score under each method."""
    clients, records = comparison.example.clients, []
    for client_id, client in clients.items():
        record = {"client": client_id} | {split: client[split] for split in SPLITS}
        for method in comparison.scored:
            client_results = method.scored[0].clients.get(client_id, {})
            record[method.label] = client_results.get(comparison.score_key)
        records.append(record)
    columns = [
        Column("client", "Client", lambda name: client_text(clients[name]), aligns_left=True),
        *(Column(split, heading, integer) for split, heading in SPLITS.items()),
        *_method_columns(comparison),
    ]
    score_name, seed = comparison.score_name.lower(), comparison.example.seed
    title = f"Each client's images and {score_name}, on seed {seed}"
    return ReportTable("clients", title, records, columns)


def _classes_table(comparison: Comparison) -> ReportTable:
    """Make a table of each class's recall on the test images, under each method."""
    recalls = {}  # by method, and then by class number
    for method in comparison.scored:
        if class_recall := method.scored[0].results.get("class_recall"):
            recalls[method.label] = class_recall
    classes = comparison.example.results["classes"] if recalls else ()
    records = [
        {"class": name} | {label: recalls[label][index] for label in recalls}
        for index, name in enumerate(classes)
    ]
    columns = [Column("class", "Class"), *_method_columns(comparison)]
    title = f"Each class's test recall, on seed {comparison.example.seed}"
    return ReportTable("classes", title, records, columns)


def _method_columns(comparison: Comparison) -> list[Column]:
    """Make a column of percentages for each method that has a score, keyed by its label."""
    return [Column(method.label, method.label, percent) for method in comparison.scored]


def _runs_table(comparison: Comparison) -> ReportTable:
    """Make a table with a row for every run, also those whose settings were not chosen."""
    records = [
        _run_record(method, trial) for method in comparison.methods for trial in method.trials
    ]
    columns = [
        Column("method", "Method"),
        Column("folder", "Folder"),
        Column("status", "Status"),
        Column("in_table", "In the table"),
        Column("lr", "lr"),
        Column("retrain_lr", "Retraining lr"),
        Column("also_tuned", "Also tuned"),
        Column("seed", "Seed"),
        Column("selected_round", "Selected round", round_text),
        score_column(f"val_{comparison.measure}"),
        score_column(comparison.score_key),
    ]
    return ReportTable("runs", "Every run", records, columns)


def _run_record(method: MethodRuns, trial: Trial) -> dict[str, Any]:
    """Make the row for one of a method's trials in the table of runs."""
    results = trial.results
    return {
        "method": method.label,
        "folder": str(trial.run.folder),
        "in_table": trial in method.scored,
        **values_by_phase(trial, "lr"),
        "seed": trial.seed,
        "status": results["status"],
        "selected_round": results["selected_round"],
        "val_accuracy": results["val_accuracy"],
        "test_accuracy": results["test_accuracy"],
        "also_tuned": method.describe_settings(trial, method.varied_keys) or None,
        "val_balanced_accuracy": results.get("val_balanced_accuracy"),
        "test_balanced_accuracy": results.get("test_balanced_accuracy"),
    }
