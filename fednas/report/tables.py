"""What the report's tables hold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fednas.console import duration, size
from fednas.report import budgets, costs, differences, naming, sites
from fednas.report.cell_text import NOTHING, count, percent
from fednas.report.comparison import Comparison
from fednas.report.method import Method, point_of
from fednas.report.paper import paper_accuracy
from fednas.report.table_formats import Table
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.store.identity import NEUTRAL

OPTIMISTIC, PAPER = "Best round (optimistic)", "Paper's figure"
SCORES = {
    "test_accuracy": "Test accuracy",
    "test_balanced_accuracy": "Balanced",
    "test_worst_tenth": "Worst tenth",
    "unseen_test_accuracy": "Unseen clients",
    "optimistic_test_accuracy": OPTIMISTIC,
}
COMMONEST = "Naming the commonest class"
COSTS = ("parameters", "macs", "seconds", "bytes_up", "bytes_down")


def comparison_table(comparison: Comparison) -> Table:
    methods = comparison.methods
    balanced = any(method.first.criterion != "val_accuracy" for method in methods)
    rows = [_row(method, balanced) for method in methods]
    header = [name for name in rows[0] if any(row[name] != NOTHING for row in rows)]
    if all(len(method.grid) == 1 for method in methods):
        header.remove("Tried")
    rows += _commonest_class(comparison)
    return Table(
        "comparison",
        comparison.title,
        header,
        [[row.get(name, NOTHING) for name in header] for row in rows],
        [_record(method) for method in methods],
        words=2,
        legend=" ".join(_legend(comparison, header)),
    )


def leading_tables(comparison: Comparison) -> list[Table]:
    """Those that a reader sees first, wherever the comparison is shown."""
    return [
        comparison_table(comparison),
        *differences.tables(comparison),
        *costs.tables(comparison),
    ]


def _commonest_class(comparison: Comparison) -> Iterator[dict[str, str]]:
    """What a model scores that looks at no image, on the splits of the row with the most seeds."""
    method = max(comparison.scored, key=lambda each: len(each.scored), default=None)
    if method and (mean := method.mean("majority_accuracy")) is not None:
        accuracy = percent(mean, method.deviation("majority_accuracy"))
        yield {"Method": COMMONEST, "Seeds": str(len(method.scored)), "Test accuracy": accuracy}


def _row(method: Method, balanced: bool) -> dict[str, str]:
    record, ended = _record(method), bool(method.scored)
    trial = method.typical
    scores = {
        heading: percent(record[score], record[f"{score}_deviation"])
        for score, heading in SCORES.items()
        if balanced or "balanced" not in score
    }
    return {
        "Method": method.label,
        "Model": record["model"],
        "Rounds": " + ".join(f"{rounds:,}" for rounds in trial.rounds),
        "lr": ", ".join(f"{rate:g}" for rate in trial.rates) if ended else NOTHING,
        "Also chosen": (ended and record["also_chosen"]) or NOTHING,
        "Tried": str(record["settings_tried"]),
        "Seeds": str(record["seeds"]),
        **(scores if ended else scores | {"Test accuracy": "diverged"}),
        PAPER: percent(record["paper_accuracy"]),
        "Parameters": count(record["parameters"]) if ended else NOTHING,
        "MACs": count(record["macs"]) if ended else NOTHING,
        "Time": duration(record["seconds"]) if ended else NOTHING,
        "Sent": size(record["bytes_up"] + record["bytes_down"]) if ended else NOTHING,
    }


def _record(method: Method) -> dict[str, Any]:
    trial = (method.scored or method.trials)[0]
    later = "unseen_test_accuracy", "majority_accuracy"  # released columns keep their places
    record: dict[str, Any] = {"method": method.label, "model": trial.results["model"]}
    record |= _phases(trial, "rounds", trial.rounds)
    record |= _phases(trial, "lr", trial.rates if method.scored else ())
    record |= {"lrs_tried": len({t.rates for t in method.trials}), "seeds": len(method.scored)}
    for score in ("val_accuracy", *(name for name in SCORES if name not in later)):
        record |= {score: method.mean(score), f"{score}_deviation": method.deviation(score)}
    record["paper_accuracy"] = paper_accuracy(trial)
    record |= {name: method.mean(name) for name in (*COSTS, "epsilon", "delta")}
    record |= {"settings_tried": len(method.grid), "also_chosen": _further(method, trial)}
    for score in later:
        record |= {score: method.mean(score), f"{score}_deviation": method.deviation(score)}
    return record


def _further(method: Method, trial: Trial) -> str:
    """The run's values of the keys that were tuned beside the learning rates."""
    return ", ".join(method.assignments(point_of(trial, method.varied))[len(trial.rates) :])


def _phases(trial: Trial, name: str, values: Sequence[float]) -> dict[str, Any]:
    """The first phase's value under the plain name, whether it searches or only retrains."""
    names = (name, f"retrain_{name}")[: len(trial.rate_keys)]
    return dict.fromkeys(names) | dict(zip(names, values, strict=False))


def _legend(comparison: Comparison, header: Sequence[str]) -> Iterator[str]:
    over = "the mean over clients" if comparison.first.personalized else "the share of test images"
    yield f"Accuracy is {over}, in percent, at the round and settings chosen on validation."
    if "Tried" in header:
        yield "Tried is the number of settings that the row ran."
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
    if any(len(method.first.rates) > 1 for method in comparison.methods):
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
    yield from sites.tables(comparison)
    yield _runs(comparison)


def _budgets(comparison: Comparison) -> Iterator[Table]:
    rows, records = [], []
    for method, most, macs, accuracy, deviation in budgets.outcomes(comparison):
        rows.append([method.label, count(most), count(macs), percent(accuracy, deviation)])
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
                rows.append([method.label, client["id"], network, *map(count, costs.values())])
                records.append(
                    {"method": method.label, "client": client["id"], "network": network} | costs
                )
    if rows:
        header = ["Method", "Client", "Network", "Budget", "MACs", "Parameters"]
        title = f"Each client's network, on seed {seed}"
        yield Table("networks", title, header, rows, records, words=3)


def _settings(comparison: Comparison) -> Iterator[Table]:
    facts = [m.typical.method_settings | m.typical.constants for m in comparison.methods]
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
        name = client["id"] + " (unseen)" * client.get("unseen", False)
        rows.append([name, *map(str, counts.values()), *map(percent, scores.values())])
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
        rows.append([name, *map(percent, scores.values())])
        records.append({"class": name} | scores)
    if recalls:
        title = f"Each class's test recall, on seed {example.seed}"
        yield Table("classes", title, ["Class", *recalls], rows, records)


def _runs(comparison: Comparison) -> Table:
    header = ["Method", "Folder", "Status", "Settings", "Seed", "Round", "Validation", "Test"]
    copied = ("status", "selected_round", "val_accuracy", "test_accuracy")
    rows, records = [], []
    for method in comparison.methods:
        for trial in method.trials:
            results, counted = trial.results, trial in method.scored
            status = "in the table" if counted else results["status"]
            further = _further(method, trial)
            rates = ", ".join(filter(None, [*(f"{rate:g}" for rate in trial.rates), further]))
            place = [rates, str(trial.seed), str(results["selected_round"] or NOTHING)]
            scores = [percent(results["val_accuracy"]), percent(results["test_accuracy"])]
            rows.append([method.label, trial.run.folder.resolve().name, status, *place, *scores])
            records.append(
                {"method": method.label, "folder": str(trial.run.folder), "in_table": counted}
                | _phases(trial, "lr", trial.rates)
                | {"seed": trial.seed}
                | {name: results[name] for name in copied}
                | {"also_tuned": further}
            )
    return Table("runs", "Every run", header, rows, records, words=3)
