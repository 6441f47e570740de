"""The main tables: the comparison, the summary of all comparisons, and the order of the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

from fednas.console import duration, size
from fednas.report import budgets, costs, details, differences, naming, sites
from fednas.report.cell_text import count, percent, whole
from fednas.report.comparison import Comparison
from fednas.report.method import Method
from fednas.report.paper import paper_accuracy
from fednas.report.table_formats import Column, Table
from fednas.report.trial import BALANCED

FIRST_SCORES = (
    *("val_accuracy", "test_accuracy", "test_balanced_accuracy"),
    *("test_worst_tenth", "optimistic_test_accuracy"),
)
LATER_SCORES = (  # columns are only ever added at the end of a CSV file
    *("unseen_test_accuracy", "majority_accuracy", "val_balanced_accuracy"),
    *("test_balanced_worst_tenth", "optimistic_test_balanced_accuracy"),
    *("unseen_test_balanced_accuracy", "alone_test_accuracy", "alone_test_balanced_accuracy"),
)


def tables_of(comparison: Comparison) -> tuple[list[Table], list[Table]]:
    """Those that a reader sees first, wherever the comparison is shown, and the others."""
    leading = [comparison_table(comparison), differences.table(comparison), costs.table(comparison)]
    further = [budgets.table(comparison), *details.tables(comparison), *sites.tables(comparison)]
    alone = len(comparison.methods) == 1 and comparison.example.scores(comparison.measure)
    (leading if alone else further).insert(0, sites.networks(comparison))
    return [each for each in leading if each.records], [each for each in further if each.records]


def comparison_table(comparison: Comparison) -> Table:
    records, score = list(map(_record, comparison.methods)), comparison.score
    balanced = comparison.measure == BALANCED
    columns = [
        Column("method", "Method"),
        Column("failure", "Failure"),
        Column(score, comparison.score_name, percent),
        *[Column("test_accuracy", "Plain accuracy", percent)] * balanced,
        Column(f"alone_{score}", "Alone", percent),
        Column(f"test_{'balanced_' * balanced}worst_tenth", "Worst tenth", percent),
        Column(f"unseen_{score}", "Unseen clients", percent),
        Column(f"optimistic_{score}", "Best round (optimistic)", percent),
        *[Column("paper_accuracy", "Paper's best round", percent)] * (not balanced),
        Column("seeds", "Seeds", whole),
        Column("model", "Model"),
        *[Column("image_size", "Pixels")] * (len({r["image_size"] for r in records}) > 1),
        Column("tuning_kept", "Weights trained"),
        Column("rounds", "Rounds", whole),
        Column("lr", "lr", "{:g}".format),
        Column("retrain_rounds", "Retraining rounds", whole),
        Column("retrain_lr", "Retraining lr", "{:g}".format),
        Column("also_chosen", "Also chosen"),
        *[Column("settings_tried", "Tried", whole)] * any(r["settings_tried"] > 1 for r in records),
        Column("parameters", "Parameters", count),
        Column("macs", "MACs", count),
        Column("seconds", "Time", duration),
        Column("bytes", "Sent", size),
    ]
    return Table("comparison", "Result", records, columns, " ".join(_legend(comparison)))


def _record(method: Method) -> dict[str, Any]:
    trial, ended = method.typical, bool(method.scored)
    record = {"method": method.label, "model": trial.results["model"]}
    record |= details.by_phase(trial, "rounds") | details.by_phase(trial, "lr")
    rates = {point[: len(trial.used("lr"))] for point in method.grid}
    record |= {"lrs_tried": len(rates), "seeds": len(method.scored)}
    for score in FIRST_SCORES:
        record |= method.summary(score)
    record["paper_accuracy"] = paper_accuracy(trial)
    for cost in ("parameters", "macs", "seconds", "bytes_up", "bytes_down"):
        record[cost] = method.mean(cost)
    record |= {"epsilon": None, "delta": method.mean("delta"), "settings_tried": len(method.grid)}
    record["also_chosen"] = method.assignments(trial, method.varied) or None
    for score in LATER_SCORES:
        record |= method.summary(score)
    kept = dict.fromkeys(filter(None, (each.results.get("tuning_kept") for each in method.scored)))
    return record | {
        "bytes": record["bytes_up"] + record["bytes_down"] if ended else None,
        "image_size": naming.image_size(trial),
        "tuning_kept": " or ".join(kept) or None,
        "failure": None if ended else method.failures[0].results["status"],
        "nominal_epsilon": None,
        **method.privacy,
    }


def _legend(comparison: Comparison) -> Iterator[str]:
    over = "the mean over clients" if comparison.example.personalized else "over all test images"
    yield f"A score is {over}, in percent, at the round and settings chosen on validation."
    if comparison.measure == BALANCED:
        yield "Balanced accuracy, the mean recall of the classes, selects and is compared."
    if last := [m.label for m in comparison.scored if m.typical.results["selected_by"] == "last"]:
        whose = "" if len(last) == len(comparison.scored) else f" for {'; '.join(last)}"
        yield f"No round was chosen{whose}: the last one counts."
    if len(comparison.reference.scored) > 1:
        yield "± is the sample standard deviation over seeds."
    if comparison.reference.mean(f"optimistic_{comparison.score}") is not None:
        yield "The best round is picked on the test images, as the FedNAS paper does."
    if (majority := comparison.reference.mean("majority_accuracy")) is not None:
        yield f"Always naming the commonest class has a plain accuracy of {percent(majority)}."
    if deltas := {f"{d:g}" for each in comparison.methods if (d := each.mean("delta"))}:
        yield f"ε is at δ = {' or '.join(sorted(deltas))}."
    if any("nominal_epsilon" in each.privacy for each in comparison.methods):
        yield "A nominal ε guarantees nothing: the seed gave the noise, or settings were tuned."


def summary(comparisons: Sequence[Comparison]) -> Table:
    """The table that papers print: methods down, datasets or partitions across."""
    methods = sorted((m for each in comparisons for m in each.methods), key=naming.place)
    rows: dict[str, dict[str, Any]] = {each.label: {"method": each.label} for each in methods}
    columns, bold = [Column("method", "Method")], set()
    for each in comparisons:
        columns.append(Column(each.heading, each.heading, percent))
        for method in each.methods:
            keys = each.heading, f"{each.heading}_deviation"
            rows[method.label] |= zip(keys, method.summary(each.score).values(), strict=True)
        means = {method.label: method.mean(each.score) for method in each.scored}
        best = [label for label, mean in means.items() if mean == max(means.values())]
        bold |= {(list(rows).index(label), each.heading) for label in best if len(means) > 1}
    names = " or ".join(dict.fromkeys(each.score_name.lower() for each in comparisons))
    legend = (
        f"{names.capitalize()} in percent: mean ± sample standard deviation over seeds. "
        "Bold marks the highest mean of a column."
    )
    records = list(rows.values()) if len(methods) > 1 else []
    return Table("summary", "Summary", records, columns, legend, bold, shrinks=True)
