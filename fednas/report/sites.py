"""How each row's models do at each site: scores, recall by class, confusions and calibration."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fednas.report.cell_text import NOTHING, percent
from fednas.report.comparison import Comparison
from fednas.report.table_formats import Table
from fednas.report.trial import Trial

Site = Mapping[str, Any]  # an entry of `sites` in results.json
Entry = tuple[str, Trial, Site]  # with its row's label
NO_CLASS = "(not a number)"


def calibration_error(bins: Sequence[Sequence[float]]) -> float:
    """The mean gap between confidence and accuracy (Guo et al., 2017)."""
    gaps = sum(images * abs(confidence - accuracy) for images, confidence, accuracy in bins)
    return gaps / sum(images for images, _, _ in bins)


def tables(comparison: Comparison) -> Iterator[Table]:
    seed = comparison.example.seed
    entries = [
        (method.label, trial, site)
        for method in comparison.scored
        for trial in method.scored
        if trial.seed == seed
        for site in trial.results.get("sites", ())
    ]
    for unseen, prefix, whose in ((False, "site", "site's"), (True, "unseen", "unseen client's")):
        if own := [entry for entry in entries if entry[2]["unseen"] == unseen]:
            yield _scores(f"{prefix}-scores", f"Each {whose} scores, on seed {seed}", own)
            yield _recalls(f"{prefix}-recall", f"Each {whose} recall by class, on seed {seed}", own)
            yield _confusions(
                f"{prefix}-confusion", f"Each {whose} confusions, on seed {seed}", own
            )


def _scores(name: str, title: str, entries: Sequence[Entry]) -> Table:
    rows, records = [], []
    for label, trial, site in entries:
        scores = {
            "selection_score": site.get(trial.criterion),
            **{key: site[key] for key in ("test_accuracy", "test_balanced_accuracy", "auroc")},
            "calibration_error": calibration_error(site["calibration"]),
        }
        images = sum(count for _, _, count in site["confusion"])
        rows.append([label, site["id"], f"{images:,}", *map(percent, scores.values())])
        records.append({"method": label, "site": site["id"], "test_images": images} | scores)
    header = ["Method", "Site", "Test images", "Validation", "Test", "Balanced", "AUROC", "ECE"]
    legend = (
        "In percent. Validation is the score that selection goes by: balanced accuracy under "
        "select=balanced_accuracy, and else accuracy. ECE is the expected calibration error, the "
        "mean gap between confidence and accuracy. With few images it is too high."
    )
    return Table(name, title, header, rows, records, 2, legend)


def _recalls(name: str, title: str, entries: Sequence[Entry]) -> Table:
    rows, records = [], []
    for label, trial, site in entries:
        classes = [*trial.results["classes"], NO_CLASS]
        by_class: dict[int, Counter[int]] = {}
        for true, named, images in site["confusion"]:
            by_class.setdefault(true, Counter())[named] = images
        for true, named in by_class.items():
            images = named.total()
            recall = named.pop(true, 0) / images
            mistake = classes[named.most_common(1)[0][0]] if named else NOTHING
            rows.append([label, site["id"], classes[true], mistake, f"{images:,}", percent(recall)])
            records.append(
                {"method": label, "site": site["id"], "class": classes[true]}
                | {"test_images": images, "recall": recall}
            )
    header = ["Method", "Site", "Class", "Most often taken for", "Test images", "Recall"]
    return Table(name, title, header, rows, records, 4)


def _confusions(name: str, title: str, entries: Sequence[Entry]) -> Table:
    rows = []
    for label, trial, site in entries:
        classes = [*trial.results["classes"], NO_CLASS]
        for true, named, images in site["confusion"]:
            rows.append([label, site["id"], classes[true], classes[named], str(images)])
    return Table(name, title, ["Method", "Site", "Class", "Taken for", "Images"], rows, words=4)
