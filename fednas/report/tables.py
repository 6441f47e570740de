"""A report's main tables: each comparison's result, the summary of all, and the order of the rest.

A comparison is a group of methods that had the same test images. Each method is one row, and its
figures are means over seeds, at the settings that scored best on validation.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from fednas.console import duration, size
from fednas.report import budgets, costs, details, differences, naming, sites
from fednas.report.cell_text import abbreviate, fine_tuning_text, integer, percent
from fednas.report.comparison import Comparison
from fednas.report.method_runs import MethodRuns
from fednas.report.paper import paper_accuracy
from fednas.report.score_names import BALANCED, FINE_TUNING, WORST_TENTH
from fednas.report.table_formats import Column, ReportTable, score_column

# Keys of results.json, in the order of the CSV file's columns. New ones are only added at its end.
FIRST_SCORES = (
    *("val_accuracy", "test_accuracy", "test_balanced_accuracy"),
    *("test_worst_tenth", "optimistic_test_accuracy"),
)
LATER_SCORES = (
    *("unseen_test_accuracy", "majority_accuracy", "val_balanced_accuracy"),
    *("test_balanced_worst_tenth", "optimistic_test_balanced_accuracy"),
    *("unseen_test_balanced_accuracy", "alone_test_accuracy", "alone_test_balanced_accuracy"),
)


def tables_of(comparison: Comparison) -> tuple[list[ReportTable], list[ReportTable]]:
    """Make all of a comparison's tables that have any rows.

    Returns:
        The main tables, which a reader sees first, and the tables of details.
    """
    main = [comparison_table(comparison), differences.table(comparison), costs.table(comparison)]
    detail = [budgets.table(comparison), *details.tables(comparison), *sites.tables(comparison)]
    # With only one method, its sites' scores are the news.
    if len(comparison.methods) == 1 and comparison.example.scored_clients(comparison.measure):
        main.insert(0, sites.networks_table(comparison))
    else:
        detail.insert(0, sites.networks_table(comparison))
    return [table for table in main if table.records], [table for table in detail if table.records]


def comparison_table(comparison: Comparison) -> ReportTable:
    """Make the table of results, with each method's scores, chosen settings and costs."""
    records = [_method_record(method) for method in comparison.methods]
    columns = [
        Column("method", "Method"),
        Column("failure", "Failure"),
        *_score_columns(comparison),
        Column("seeds", "Seeds", integer),
        *_setting_columns(records),
        Column("parameters", "Parameters", abbreviate),
        Column("macs", "MACs", abbreviate),
        Column("seconds", "Time", duration),
        Column("bytes", "Sent", size),
    ]
    legend = " ".join(_legend_sentences(comparison))
    return ReportTable("comparison", "Result", records, columns, legend)


def _score_columns(comparison: Comparison) -> Iterator[Column]:
    """Yield the result table's columns of scores, in the kind of accuracy that is compared."""
    key, is_balanced = comparison.score_key, comparison.measure == BALANCED
    yield score_column(key)
    if is_balanced:
        yield score_column("test_accuracy")
    yield score_column(f"alone_{key}")
    yield score_column(WORST_TENTH[comparison.measure])
    yield score_column(f"unseen_{key}")
    yield score_column(f"optimistic_{key}")
    if not is_balanced:  # the paper reports only plain accuracy
        yield Column("paper_accuracy", "Paper's best round", percent)


def _setting_columns(records: Sequence[dict[str, Any]]) -> Iterator[Column]:
    """Yield the result table's columns of settings. Two appear only if `records` need them."""
    yield Column("model", "Model")
    if len({record["image_size"] for record in records}) > 1:
        yield Column("image_size", "Pixels")
    yield Column("tuning_kept", FINE_TUNING, fine_tuning_text, aligns_left=True)
    yield Column("rounds", "Rounds", integer)
    yield Column("lr", "lr", "{:g}".format)
    yield Column("retrain_rounds", "Retraining rounds", integer)
    yield Column("retrain_lr", "Retraining lr", "{:g}".format)
    yield Column("also_chosen", "Also chosen")
    if any(record["settings_tried"] > 1 for record in records):
        yield Column("settings_tried", "Settings tried", integer)


def _method_record(method: MethodRuns) -> dict[str, Any]:
    """Make a method's row in the result table, with its keys in the order of the CSV columns."""
    trial = method.typical
    rate_count = len(trial.effective_keys("lr"))  # a grid point starts with its learning rates
    record = {
        "method": method.label,
        "model": trial.results["model"],
        **details.values_by_phase(trial, "rounds"),
        **details.values_by_phase(trial, "lr"),
        "lrs_tried": len({point[:rate_count] for point in method.grid}),
        "seeds": len(method.scored),
    }
    for key in FIRST_SCORES:
        record |= method.summarize(key)
    record["paper_accuracy"] = paper_accuracy(trial)
    for key in ("parameters", "macs", "seconds", "bytes_up", "bytes_down"):
        record[key] = method.mean(key)
    record |= {
        "epsilon": method.privacy.get("epsilon"),
        "delta": method.mean("delta"),
        "settings_tried": len(method.grid),
        "also_chosen": method.describe_settings(trial, method.varied_keys) or None,
    }
    for key in LATER_SCORES:
        record |= method.summarize(key)
    tunings_kept = filter(None, (run.results.get("tuning_kept") for run in method.scored))
    return record | {
        "bytes": record["bytes_up"] + record["bytes_down"] if method.scored else None,
        "image_size": naming.image_size(trial),
        "tuning_kept": " or ".join(dict.fromkeys(tunings_kept)) or None,
        "failure": None if method.scored else method.failures[0].results["status"],
        "nominal_epsilon": method.privacy.get("nominal_epsilon"),
    }


def _legend_sentences(comparison: Comparison) -> Iterator[str]:
    """Yield the sentences that explain the result table, only for what it shows."""

    def is_shown(key: str) -> bool:
        return any(method.mean(key) is not None for method in comparison.scored)

    pooling = "the mean over clients" if comparison.example.personalized else "over all test images"
    yield f"A score is {pooling}, in percent, at the round and settings chosen on validation."
    if comparison.measure == BALANCED:
        yield "Methods are compared by balanced accuracy, which is the mean recall of the classes."
    labels = [
        method.label
        for method in comparison.scored
        if method.typical.results["selected_by"] == "last"
    ]
    if labels:
        which = "" if len(labels) == len(comparison.scored) else f" for {'; '.join(labels)}"
        yield f"No round was chosen{which}: the last one counts."
    if len(comparison.reference.scored) > 1:
        yield "± is the sample standard deviation over seeds."
    if is_shown(f"alone_{comparison.score_key}"):
        yield "Alone is the score if each client uses only its own images."
    if is_shown(WORST_TENTH[comparison.measure]):
        yield "Worst tenth is the mean of the 10% of clients that score lowest."
    if is_shown(f"unseen_{comparison.score_key}"):
        yield "Unseen clients took no part in training, and the other scores omit them."
    if is_shown(f"optimistic_{comparison.score_key}"):
        yield "The best round is picked on the test images, as in the FedNAS paper, so it flatters."
    if (majority := comparison.reference.mean("majority_accuracy")) is not None:
        yield f"Always predicting the commonest class has a test accuracy of {percent(majority)}."
    if deltas := {
        f"{method.mean('delta'):g}" for method in comparison.methods if method.mean("delta")
    }:
        yield f"The privacy budget ε is at δ = {' or '.join(sorted(deltas))}."
    if any("nominal_epsilon" in method.privacy for method in comparison.methods):
        yield (
            "A nominal ε guarantees nothing: either the noise can be recomputed from the seed, or "
            "settings were chosen by validation scores, which have no noise."
        )


def summary_table(comparisons: Sequence[Comparison]) -> ReportTable:
    """Make the table that papers print: a row for each method, and a column for each comparison.

    It has no rows if the report has only one method.
    """
    methods = [method for comparison in comparisons for method in comparison.methods]
    labels = list(dict.fromkeys(method.label for method in sorted(methods, key=naming.row_order)))
    records: dict[str, dict[str, Any]] = {label: {"method": label} for label in labels}
    columns = [Column("method", "Method")]
    bold = set()
    for comparison in comparisons:
        heading, key = comparison.heading, comparison.score_key
        columns.append(Column(heading, heading, percent))
        for method in comparison.methods:
            statistics = method.summarize(key)
            records[method.label][heading] = statistics[key]
            records[method.label][f"{heading}_deviation"] = statistics[f"{key}_deviation"]
        means = {method.label: method.mean(key) for method in comparison.scored}
        for label, mean in means.items():
            if len(means) > 1 and mean == max(means.values()):
                bold.add((labels.index(label), heading))
    score_names = dict.fromkeys(comparison.score_name.lower() for comparison in comparisons)
    legend = (
        f"{' or '.join(score_names).capitalize()} in percent: mean ± sample standard deviation "
        "over seeds. Bold marks the highest mean of a column."
    )
    rows = list(records.values()) if len(methods) > 1 else []
    return ReportTable("summary", "Summary", rows, columns, legend, bold, shrinks=True)
