"""How each row's models do at each site: networks, scores, recall by class and confusions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from fednas.report.budgets import COST_COLUMNS, COSTS
from fednas.report.cell_text import limits, percent, points, whole
from fednas.report.comparison import Comparison
from fednas.report.table_formats import Column, Table
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.store.identity import checksum

Entry = tuple[str, Trial, dict[str, Any]]  # a row's label, its run, and one of its clients
NO_CLASS = "(not a number)"
NAMES = Column("method", "Method"), Column("site", "Site")
IMAGES = Column("test_images", "Test images", whole)


def network_text(genotype: dict[str, Any]) -> str:
    return genotype.get("text") or str(genotype_text.from_json(genotype))


def _entries(comparison: Comparison) -> Iterator[Entry]:
    for method in comparison.methods:
        # A run that lacks a site has no pooled score, but the other sites' scores hold.
        incomplete = [trial for trial in method.failures if trial.unscored]
        for trial in (method.scored or incomplete)[:1]:
            yield from ((method.label, trial, client) for client in trial.clients.values())


def networks(comparison: Comparison) -> Table:
    score, records = comparison.score, []
    for label, trial, client in _entries(comparison):
        # With budgets, clients' networks differ, and the run's costs are only their means.
        facts = client if trial.budgets else {key: trial.results.get(key) for key in COSTS} | client
        network = _network(trial, client.get("genotype") or trial.results["genotype"])
        budget = trial.budgets.get(client["id"], {})
        own, alone = client.get(score), client.get(f"alone_{score}")
        record = {"method": label, "client": client["id"], "network": network}
        record |= {"budget_macs": budget.get("macs")} | {key: facts.get(key) for key in COSTS}
        record |= {"budget": limits(budget) or None, "test_images": client["test"] or None}
        record |= {score: own, f"alone_{score}": alone, "note": _note(client, own)}
        record["gain"] = None if own is None or alone is None else own - alone
        record["name"] = f"cells {checksum(network)}" if "Genotype(" in network else network
        records.append(record)
    who = "site" if comparison.example.natural else "client"
    columns = [
        *NAMES[: len(comparison.methods) > 1],
        Column("client", who.capitalize()),
        Column("name", "Network"),
        Column(score, comparison.score_name, percent),
        Column(f"alone_{score}", "Alone", percent),
        Column("gain", "Gain", points),
        IMAGES,
        *COST_COLUMNS,
        Column("budget", "Budget"),
        Column("note", "Note"),
    ]
    legend = "Scores are in percent. MACs are multiply-accumulates for one image."
    if any(each["gain"] is not None for each in records):
        legend += f" Alone is the same recipe with only that {who}'s images."
    title = f"Each {who}'s network and score, on seed {comparison.example.seed}"
    return Table("networks", title, records, columns, legend)


def _network(trial: Trial, genotype: dict[str, Any] | None) -> str:
    """Personalized FedNAS has genotypes, but it is the supernet that was scored."""
    is_supernet = trial.searches and not trial.retrains
    return network_text(genotype) if genotype and not is_supernet else trial.results["model"]


def _note(client: dict[str, Any], score: float | None) -> str | None:
    if client.get("unscored"):
        return "missed the scoring"
    if not client["train"]:
        return "only tests" if score is not None else "only tests; no score"
    if client.get("unseen"):
        return "never trained"
    return "no score" if score is None and client["test"] else None


def tables(comparison: Comparison) -> Iterator[Table]:
    tested = [entry for entry in _entries(comparison) if "test_images" in entry[2]]
    for unseen, prefix, whose in ((False, "site", "site's"), (True, "unseen", "unseen client's")):
        own = [entry for entry in tested if entry[2].get("unseen", False) == unseen]
        title = f"Each {whose} {{}}, on seed {comparison.example.seed}".format
        yield _scores(f"{prefix}-scores", title("scores"), own)
        yield _recalls(f"{prefix}-recall", title("recall by class"), own)
        yield _confusions(f"{prefix}-confusion", title("confusions"), own)


def _scores(name: str, title: str, entries: Sequence[Entry]) -> Table:
    records = [
        {"method": label, "site": site["id"], "test_images": site["test_images"]}
        | {"selection_score": site.get(f"val_{trial.measure}")}
        | {key: site.get(key) for key in ("test_accuracy", "test_balanced_accuracy", "auroc")}
        | {"calibration_error": site["ece"]}
        | {"calibration_error_by_chance": site["ece_by_chance"]}
        for label, trial, site in entries
    ]
    headings = {"selection_score": "Validation", "test_accuracy": "Test"}
    headings |= {"test_balanced_accuracy": "Balanced", "auroc": "AUROC"}
    headings |= {"calibration_error": "ECE", "calibration_error_by_chance": "ECE by chance"}
    columns = [*NAMES, IMAGES, *(Column(*each, percent) for each in headings.items())]
    legend = (
        "In percent. Validation is the score that selects. ECE is the mean gap between confidence "
        "and accuracy. A perfectly calibrated model would show about the ECE by chance."
    )
    return Table(name, title, records, columns, legend)


def _recalls(name: str, title: str, entries: Sequence[Entry]) -> Table:
    records = []
    for label, trial, site in entries:
        classes = [*trial.results["classes"], NO_CLASS]
        by_class: dict[int, Counter[int]] = {}
        for true, named, images in site["confusion"]:
            by_class.setdefault(true, Counter())[named] = images
        for true, named in by_class.items():
            images, hits = named.total(), named.pop(true, 0)
            records.append(
                {"method": label, "site": site["id"], "class": classes[true]}
                | {"test_images": images, "recall": hits / images}
                | {"taken_for": classes[named.most_common(1)[0][0]] if named else None}
            )
    words = Column("class", "Class"), Column("taken_for", "Most often taken for")
    return Table(
        name, title, records, [*NAMES, *words, IMAGES, Column("recall", "Recall", percent)]
    )


def _confusions(name: str, title: str, entries: Sequence[Entry]) -> Table:
    words, records = ("Method", "Site", "Class", "Taken for"), []
    for label, trial, site in entries:
        classes = [*trial.results["classes"], NO_CLASS]
        for true, named, images in site["confusion"]:
            cells = label, site["id"], classes[true], classes[named]
            records.append(dict(zip(words, cells, strict=True)) | {"Images": images})
    return Table(
        name, title, records, [*map(Column, words, words), Column("Images", "Images", whole)]
    )
