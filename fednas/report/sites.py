"""A report's tables of sites: each one's network, scores, gain, recall by class and confusions.

A site, or client, is one participant of the federation. An unseen one was kept out of training, and
is only scored. A comparison is the methods that share a table, and a trial is one stored run of a
method. These tables show each method's lowest seed. A genotype describes a network's architecture.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fednas.report import gain
from fednas.report.budgets import COST_COLUMNS, NETWORK_COSTS
from fednas.report.cell_text import budget_text, client_text, integer, percent
from fednas.report.comparison import Comparison
from fednas.report.method_runs import MethodRuns
from fednas.report.table_formats import Column, ReportTable, score_column
from fednas.report.trial import Trial
from fednas.spaces import genotype_text
from fednas.store.identity import checksum

NO_CLASS = "(not a number)"  # the prediction of a network whose output is NaN
METHOD_COLUMN = Column("method", "Method")
SITE_COLUMN = Column("site", "Site")
IMAGES_COLUMN = Column("test_images", "Test images", integer)


class SiteResult(NamedTuple):
    """How one site did under one method."""

    method: MethodRuns
    trial: Trial  # the method's run that is shown
    client: dict[str, Any]  # the site's entry in that run's results.json

    @property
    def class_names(self) -> list[str]:
        """The name of each class number that the site's confusions can hold."""
        return [*self.trial.results["classes"], NO_CLASS]


def network_text(genotype: dict[str, Any]) -> str:
    """Describe a network in one line, given its genotype as results.json stores it."""
    return genotype.get("text") or str(genotype_text.from_json(genotype))


def _site_results(comparison: Comparison) -> Iterator[SiteResult]:
    """Yield the result of every site under every method, on the method's lowest seed."""
    for method in comparison.methods:
        # A run that lacks a site has no pooled score, but the other sites' scores hold.
        trials = method.scored or [trial for trial in method.failures if trial.unscored]
        if trials:
            for client in trials[0].clients.values():
                yield SiteResult(method, trials[0], client)


def networks_table(comparison: Comparison) -> ReportTable:
    """Make the main table of sites, with each one's network, test score, gain and costs."""
    records = [_network_record(site, comparison.measure) for site in _site_results(comparison)]
    noun = "site" if comparison.example.has_natural_clients else "client"
    columns = [
        Column("client_text", noun.capitalize()),
        Column("name", "Network"),
        score_column(comparison.score_key),
        score_column(f"alone_{comparison.score_key}"),
        Column("gain_text", gain.HEADING),
        Column("gain_by_seed", "Seeds with a clear difference"),
        IMAGES_COLUMN,
        *COST_COLUMNS,
        Column("budget", "Budget"),
        Column("note", "Note"),
    ]
    if len(comparison.methods) > 1:
        columns.insert(0, METHOD_COLUMN)

    legend = ["Scores are in percent. MACs are multiply-accumulates for one image."]
    if any(record["gain"] is not None for record in records):
        legend.append(gain.explain(noun))
    if any(record["gain_by_seed"] for record in records):
        legend.append(
            "The gain and its interval are this seed's. The next column counts the seeds whose own "
            "interval shows that joining is better, or worse."
        )
    if any(record["unseen"] for record in records):
        legend.append(f"An unseen {noun} took no part in training, and the run's score omits it.")
    title = f"Each {noun}'s network and score, on seed {comparison.example.seed}"
    return ReportTable("networks", title, records, columns, " ".join(legend))


def _network_record(site: SiteResult, measure: str) -> dict[str, Any]:
    """Make a site's row in the main table. `measure` is "accuracy" or "balanced_accuracy"."""
    trial, client, score_key = site.trial, site.client, f"test_{measure}"
    # With budgets, clients' networks differ, and the run's costs are only their means.
    costs = client if trial.budgets else trial.results | client
    network = _scored_network(trial, client.get("genotype") or trial.results["genotype"])
    budget = trial.budgets.get(client["id"], {})
    site_gain = gain.read_gain(client, measure)
    return {  # new keys go at the end, since programs read the CSV file
        "method": site.method.label,
        "client": client["id"],
        "network": network,
        "budget_macs": budget.get("macs"),
        **{key: costs.get(key) for key in NETWORK_COSTS},
        "budget": budget_text(budget) or None,
        "test_images": client["test"] or None,
        score_key: client.get(score_key),
        f"alone_{score_key}": client.get(f"alone_{score_key}"),
        "note": _note(client, client.get(score_key)),
        "gain": site_gain.value if site_gain else None,
        "name": f"cells {checksum(network)}" if "Genotype(" in network else network,
        "gain_low": site_gain.low if site_gain else None,
        "gain_high": site_gain.high if site_gain else None,
        "gain_text": site_gain.text if site_gain and trial.federates else None,
        "gain_by_seed": _gain_by_seed(site, measure),
        "unseen": bool(client.get("unseen")),
        "client_text": client_text(client),
    }


def _gain_by_seed(site: SiteResult, measure: str) -> str | None:
    """Say on how many of the method's seeds joining was clearly better or worse for the site.

    Returns:
        None for a client of a random partition, which has other data on each seed.
    """
    if not (site.trial.has_natural_clients and site.trial.federates):
        return None
    clients = [trial.clients.get(site.client["id"], {}) for trial in site.method.scored]
    gains = [gain.read_gain(client, measure) for client in clients]
    return gain.count_verdicts([seed_gain for seed_gain in gains if seed_gain])


def _scored_network(trial: Trial, genotype: dict[str, Any] | None) -> str:
    """Describe the network that a client was scored with, given the client's genotype if any.

    Personalized FedNAS has genotypes, but it is the supernet that was scored.
    """
    if genotype and not trial.scores_supernet:
        return network_text(genotype)
    return trial.results["model"]


def _note(client: dict[str, Any], score: float | None) -> str | None:
    """Say what is unusual about a client, given its results and its test score, if anything is."""
    if client.get("unscored"):
        return "missed the scoring"
    if not client["train"]:
        return "only tests" if score is not None else "only tests; no score"
    if client.get("unseen"):
        return "never trained"
    return "no score" if score is None and client["test"] else None


def tables(comparison: Comparison) -> Iterator[ReportTable]:
    """Yield the sites' tables of scores, recall and confusions, and the same for unseen ones."""
    tested = [site for site in _site_results(comparison) if "test_images" in site.client]
    seen = [site for site in tested if not site.client.get("unseen")]
    unseen = [site for site in tested if site.client.get("unseen")]
    on_seed = f"on seed {comparison.example.seed}"
    for sites, prefix, noun in ((seen, "site", "site"), (unseen, "unseen", "unseen client")):
        title = f"Each {noun}'s"
        yield _scores_table(f"{prefix}-scores", f"{title} scores, {on_seed}", sites)
        yield _recall_table(f"{prefix}-recall", f"{title} recall by class, {on_seed}", sites)
        yield _confusion_table(f"{prefix}-confusion", f"{title} confusions, {on_seed}", sites)


def _scores_table(name: str, title: str, sites: Sequence[SiteResult]) -> ReportTable:
    """Make a table of each site's accuracies, AUROC and calibration. `name` names its files."""
    records = [
        {
            "method": method.label,
            "site": client["id"],
            "test_images": client["test_images"],
            "selection_score": client.get(f"val_{trial.measure}"),
            "test_accuracy": client.get("test_accuracy"),
            "test_balanced_accuracy": client.get("test_balanced_accuracy"),
            "auroc": client.get("auroc"),
            "calibration_error": client["ece"],
            "calibration_error_by_chance": client["ece_by_chance"],
        }
        for method, trial, client in sites
    ]
    columns = [
        METHOD_COLUMN,
        SITE_COLUMN,
        IMAGES_COLUMN,
        Column("selection_score", "Validation", percent),
        score_column("test_accuracy"),
        score_column("test_balanced_accuracy"),
        Column("auroc", "AUROC", "{:.3f}".format),
        Column("calibration_error", "ECE", percent),
        Column("calibration_error_by_chance", "ECE by chance", percent),
    ]
    legend = (
        "All but AUROC are in percent. Validation is the plain or balanced accuracy on validation "
        "images, whichever the run selects its round by. ECE, the expected calibration error, is "
        "the mean gap between the model's confidence and its accuracy. ECE by chance is about what "
        "a perfectly calibrated model would show on so few images."
    )
    return ReportTable(name, title, records, columns, legend)


def _recall_table(name: str, title: str, sites: Sequence[SiteResult]) -> ReportTable:
    """Make a table of each site's recall and commonest mistake by class. `name` names its files."""
    records = []
    for site in sites:
        predictions: dict[int, Counter[int]] = {}  # images, by true and then by predicted class
        for label, predicted, count in site.client["confusion"]:
            predictions.setdefault(label, Counter())[predicted] = count
        for label, counts in predictions.items():
            mistakes = [predicted for predicted, _ in counts.most_common() if predicted != label]
            records.append(
                {
                    "method": site.method.label,
                    "site": site.client["id"],
                    "class": site.class_names[label],
                    "test_images": counts.total(),
                    "recall": counts[label] / counts.total(),
                    "taken_for": site.class_names[mistakes[0]] if mistakes else None,
                }
            )
    columns = [
        METHOD_COLUMN,
        SITE_COLUMN,
        Column("class", "Class"),
        Column("taken_for", "Most often mistaken for"),
        IMAGES_COLUMN,
        Column("recall", "Recall", percent),
    ]
    return ReportTable(name, title, records, columns)


def _confusion_table(name: str, title: str, sites: Sequence[SiteResult]) -> ReportTable:
    """Make a table of each site's images by true and predicted class. `name` names its files."""
    records = [
        {
            "Method": site.method.label,
            "Site": site.client["id"],
            "Class": site.class_names[label],
            "Taken for": site.class_names[predicted],
            "Images": count,
        }
        for site in sites
        for label, predicted, count in site.client["confusion"]
    ]
    columns = [
        Column("Method", "Method"),
        Column("Site", "Site"),
        Column("Class", "True class"),
        Column("Taken for", "Predicted class"),
        Column("Images", "Images", integer),
    ]
    return ReportTable(name, title, records, columns)
