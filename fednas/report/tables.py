"""What the report's tables hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fednas.console import duration, size
from fednas.report import budgets, naming
from fednas.report.comparison import Comparison
from fednas.report.method import Method
from fednas.report.paper import paper_accuracy
from fednas.report.table_formats import Table
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.store.identity import NEUTRAL

NOTHING = "–"
OPTIMISTIC, PAPER = "Best round (optimistic)", "Paper's figure"
SCORES = {
    "test_accuracy": "Test accuracy",
    "test_balanced_accuracy": "Balanced",
    "test_worst_tenth": "Worst tenth",
    "optimistic_test_accuracy": OPTIMISTIC,
}
COSTS = ("parameters", "macs", "seconds", "bytes_up", "bytes_down")


def comparison_table(comparison: Comparison) -> Table:
    methods = comparison.methods
    balanced = any(method.first.criterion != "val_accuracy" for method in methods)
    rows = [_row(method, balanced) for method in methods]
    header = [name for name in rows[0] if any(row[name] != NOTHING for row in rows)]
    return Table(
        "comparison",
        comparison.title,
        header,
        [[row[name] for name in header] for row in rows],
        [_record(method) for method in methods],
        words=2,
        legend=" ".join(_legend(comparison, header)),
    )


def _row(method: Method, balanced: bool) -> dict[str, str]:
    record, ended = _record(method), bool(method.scored)
    scores = {
        heading: _percent(record[score], record[f"{score}_deviation"])
        for score, heading in SCORES.items()
        if balanced or "balanced" not in score
    }
    return {
        "Method": method.label,
        "Model": record["model"],
        "Rounds": " + ".join(f"{rounds:,}" for rounds in method.first.rounds),
        "lr": ", ".join(f"{rate:g}" for rate in method.chosen) if ended else NOTHING,
        "Seeds": str(record["seeds"]),
        **(scores if ended else scores | {"Test accuracy": "diverged"}),
        PAPER: _percent(record["paper_accuracy"]),
        "Parameters": _count(record["parameters"]) if ended else NOTHING,
        "MACs": _count(record["macs"]) if ended else NOTHING,
        "Time": duration(record["seconds"]) if ended else NOTHING,
        "Sent": size(record["bytes_up"] + record["bytes_down"]) if ended else NOTHING,
    }


def _record(method: Method) -> dict[str, Any]:
    trial = (method.scored or method.trials)[0]
    record: dict[str, Any] = {"method": method.label, "model": trial.results["model"]}
    record |= _phases(trial, "rounds", trial.rounds)
    record |= _phases(trial, "lr", method.chosen if method.scored else ())
    record |= {"lrs_tried": len(method.grid), "seeds": len(method.scored)}
    for score in ("val_accuracy", *SCORES):
        record |= {score: method.mean(score), f"{score}_deviation": method.deviation(score)}
    record["paper_accuracy"] = paper_accuracy(trial)
    return record | {name: method.mean(name) for name in (*COSTS, "epsilon", "delta")}


def _phases(trial: Trial, name: str, values: Sequence[float]) -> dict[str, Any]:
    """The first phase's value under the plain name, whether it searches or only retrains."""
    names = (name, f"retrain_{name}")[: len(trial.rate_keys)]
    return dict.fromkeys(names) | dict(zip(names, values, strict=False))


def _legend(comparison: Comparison, header: Sequence[str]) -> Iterator[str]:
    over = "the mean over clients" if comparison.first.personalized else "the share of test images"
    yield f"Accuracy is {over}, in percent, at the round and lr chosen on validation."
    if last := [m.label for m in comparison.scored if m.scored[0].results["selected_by"] == "last"]:
        whose = "" if len(last) == len(comparison.scored) else f" for {'; '.join(last)}"
        yield f"No round was chosen{whose}: the last one counts."
    if any(len(method.scored) > 1 for method in comparison.methods):
        yield "± is the sample standard deviation over seeds."
    if "Worst tenth" in header:
        yield "The worst tenth is that of the clients."
    if OPTIMISTIC in header:
        yield "The best round is picked on the test data, so it is optimistic."
    if PAPER in header:
        yield "The paper's figure (He et al.) compares only with that column, and roughly."
    if any(len(method.chosen) > 1 for method in comparison.methods):
        yield "A pair of rounds or rates is for search and retraining. Time and bytes cover both."
    if deltas := {f"{d:g}" for each in comparison.methods if (d := each.mean("delta"))}:
        yield f"ε is at δ = {' or '.join(sorted(deltas))}."


def further_tables(comparison: Comparison) -> Iterator[Table]:
    example = comparison.example
    same_clients = {
        method.label: trial.results
        for method in comparison.scored
        for trial in method.scored
        if trial.seed == example.seed
    }
    yield from _budgets(comparison)
    yield from _networks(comparison)
    if len(comparison.methods) > 1:
        yield from _settings(comparison)
    yield _clients(example, same_clients)
    yield from _classes(example, same_clients)
    yield _runs(comparison)


def _budgets(comparison: Comparison) -> Iterator[Table]:
    rows, records = [], []
    for method, most, macs, accuracy, deviation in budgets.outcomes(comparison):
        rows.append([method.label, _count(most), _count(macs), _percent(accuracy, deviation)])
        records.append(
            {"method": method.label, "budget_macs": most, "macs": macs}
            | {"test_accuracy": accuracy, "test_accuracy_deviation": deviation}
        )
    if rows:
        header = ["Method", "Clients' budget", "MACs", "Test accuracy"]
        legend = "A method without budgets is scored on the same clients, and may cost more."
        yield Table("budgets", "Accuracy by budget", header, rows, records, legend=legend)


def _networks(comparison: Comparison) -> Iterator[Table]:
    seed, rows, records = comparison.example.seed, [], []
    for method in comparison.scored:
        for trial in (t for t in method.scored if t.seed == seed and t.picks_networks):
            for client in trial.results["clients"]:
                network = str(genotype_text.from_json(client["genotype"]))
                costs = {name: client[name] for name in ("budget_macs", "macs", "parameters")}
                rows.append([method.label, client["id"], network, *map(_count, costs.values())])
                records.append(
                    {"method": method.label, "client": client["id"], "network": network} | costs
                )
    if rows:
        header = ["Method", "Client", "Network", "Budget", "MACs", "Parameters"]
        title = f"Each client's network, on seed {seed}"
        yield Table("networks", title, header, rows, records, words=3)


def _settings(comparison: Comparison) -> Iterator[Table]:
    facts = [method.first.method_settings for method in comparison.methods]
    rows = [
        [
            key,
            *(naming.value_text(each, key) if key in NEUTRAL | each else NOTHING for each in facts),
        ]
        for key in naming.differing(facts)
        if not key.endswith("._target_")
    ]
    if rows:
        header = ["Setting", *(method.label for method in comparison.methods)]
        yield Table("settings", "Settings that differ between the methods", header, rows)


def _clients(example: Trial, results: Mapping[str, Any]) -> Table:
    scored = results if example.personalized else {}
    rows, records = [], []
    for at, client in enumerate(example.results["clients"]):
        counts = {split: client[split] for split in ("train", "val", "test")}
        scores = {label: its["clients"][at]["test_accuracy"] for label, its in scored.items()}
        rows.append([client["id"], *map(str, counts.values()), *map(_percent, scores.values())])
        records.append({"client": client["id"]} | counts | scores)
    header = ["Client", "Training", "Validation", "Test", *scored]
    title = f"Each client's images{' and test accuracy' if scored else ''}, on seed {example.seed}"
    return Table("clients", title, header, rows, records)


def _classes(example: Trial, results: Mapping[str, Any]) -> Iterator[Table]:
    recalls = {
        label: its["class_recall"] for label, its in results.items() if "class_recall" in its
    }
    rows, records = [], []
    for at, name in enumerate(example.results["classes"]):
        scores = {label: recall[at] for label, recall in recalls.items()}
        rows.append([name, *map(_percent, scores.values())])
        records.append({"class": name} | scores)
    if recalls:
        title = f"Each class's test recall, on seed {example.seed}"
        yield Table("classes", title, ["Class", *recalls], rows, records)


def _runs(comparison: Comparison) -> Table:
    header = ["Method", "Folder", "Status", "lr", "Seed", "Round", "Validation", "Test"]
    copied = ("status", "selected_round", "val_accuracy", "test_accuracy")
    rows, records = [], []
    for method in comparison.methods:
        for trial in method.trials:
            results, counted = trial.results, trial in method.scored
            status = "in the table" if counted else results["status"]
            rates = ", ".join(f"{rate:g}" for rate in trial.rates)
            place = [rates, str(trial.seed), str(results["selected_round"] or NOTHING)]
            scores = [_percent(results["val_accuracy"]), _percent(results["test_accuracy"])]
            rows.append([method.label, trial.run.folder.resolve().name, status, *place, *scores])
            records.append(
                {"method": method.label, "folder": str(trial.run.folder), "in_table": counted}
                | _phases(trial, "lr", trial.rates)
                | {"seed": trial.seed}
                | {name: results[name] for name in copied}
            )
    return Table("runs", "Every run", header, rows, records, words=3)


def _percent(mean: float | None, deviation: float | None = None) -> str:
    if mean is None:
        return NOTHING
    return f"{100 * mean:.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def _count(count: float) -> str:
    count = float(f"{count:.3g}")  # first, so that 999,999 becomes 1 M
    for unit, scale in (("G", 1e9), ("M", 1e6), ("K", 1e3)):
        if count >= scale:
            return f"{count / scale:g} {unit}"
    return f"{count:g}"
