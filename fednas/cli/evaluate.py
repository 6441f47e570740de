"""`fednas evaluate DIR dataset.root=… out=DIR`: score a finished model on labelled images."""

import logging
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

import fednas
from fednas.cli.export import model_parser
from fednas.config import composed
from fednas.console import console, printable
from fednas.errors import FedNASError
from fednas.heartbeat import activity

if TYPE_CHECKING:
    from torch import Tensor

    from fednas.data.images import ImageSet, Shard
    from fednas.inference.classifier import Classifier
    from fednas.inference.evaluating import Evaluation

CLASSES_LISTED = 30  # the files have them all
OVERALL = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "ece": "Calibration error",
}
BY_CLASS = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV"}

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    options = _parsed(arguments)
    from fednas.inference.evaluating import require_free  # these need torch, and --help does not
    from fednas.on_device import thread_count

    require_free(out := Path(composed(options.out)["out"]).expanduser())
    model = fednas.load_model(
        options.folder, options.client, data=options.data, trust=options.trust
    )
    with thread_count(options.threads):
        evaluation = _evaluation(model, options)
        evaluation.write_data(out)
        evaluation.write_page(out, model)
    _print_measures(evaluation.measures)
    for caution in evaluation.all_cautions():
        console.print(printable(caution))
    console.print(f"report.html, evaluation.json and predictions.csv are in {out}")
    return 0


def _parsed(arguments: Sequence[str]) -> Namespace:
    parser = model_parser("evaluate", "Score a model on labelled images, with 95% intervals.")
    about = "out, and dataset settings; without those, the model's own test images are scored"
    parser.add_argument("settings", nargs="*", metavar="key=value", help=about)
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="CPU threads to use")
    options = parser.parse_intermixed_args(arguments)
    by_group: dict[str, list[str]] = {"dataset": [], "out": []}
    for setting in options.settings:
        key, equals, _ = setting.lstrip("+").partition("=")
        if not equals or key.partition(".")[0] not in by_group:
            raise FedNASError(
                f"evaluate has no use for {setting!r:.100}. It takes dataset.root=PATH, other "
                "dataset settings, and out=DIR."
            )
        by_group[key.partition(".")[0]].append(setting)
    options.dataset, options.out = by_group.values()
    if options.out[-1:] in ([], ["out="], ["out=null"]):
        raise FedNASError("Name a folder for the evaluation, as out=runs/check.")
    if options.threads < 1:
        raise FedNASError("--threads counts from 1. Give 1 or more.")
    return options


def _evaluation(model: "Classifier", options: Namespace) -> "Evaluation":
    from fednas.cli.model_home import Home, require_home
    from fednas.inference import new_images
    from fednas.inference.evaluating import OWN_TEST, Evaluation

    source, card = Path(options.folder).expanduser(), model.card
    home, seen, cautions = Home.of(source, options.data, options.trust), None, []
    try:
        seen = home.seen_images(card.client) if home else None
    except FedNASError as error:
        log.warning("%s", error)

    if options.dataset:
        images, data = new_images.read_for(card, options.dataset), " ".join(options.dataset)
        shard, left_out = new_images.fit_for_testing(images, seen)
        cautions = [*images.warnings, *new_images.overlap_cautions(card, images, shard, seen)]
    else:
        home = require_home(
            home, source, "Without dataset.root, evaluate needs a run's test images"
        )
        own = home.own_images(
            card.client, "Without dataset.root, the run's test images are scored."
        )
        images, shard, data, left_out = own.images, own.test, OWN_TEST, {}
    outputs = model.outputs(_with_progress(model, images, shard))
    cohorts = seen.cohorts() if seen else {}
    return Evaluation(card, images, shard, outputs, data, cohorts, left_out, cautions)


def _with_progress(model: "Classifier", images: "ImageSet", shard: "Shard") -> Iterator["Tensor"]:
    done = 0
    with activity(lambda: f"Scored {done:,} of {len(shard):,} images"):
        for batch in model.inputs.batches_of_rows(images.pixels.open(), shard.rows):
            yield batch
            done += len(batch)


def _print_measures(measures: dict[str, Any]) -> None:
    images, patients = measures["images"], measures["patients"]
    whose = f" of {patients:,} patients" if patients < images else ""
    console.print(f"\nOn {images:,} images{whose}, in percent, with 95% intervals:")
    for key, name in OVERALL.items():
        console.print(f" {name:19}{_shown(measures[key])}")
    table = Table("Class", "Images", *BY_CLASS.values(), box=None)
    for name, own in list(measures["classes"].items())[:CLASSES_LISTED]:
        cells = [_shown(own[key]) for key in BY_CLASS] if own["images"] else ["not tested"]
        table.add_row(printable(name), f"{own['images']:,}", *cells)
    console.print(table)


def _shown(estimate: Sequence[float] | None) -> str:
    if estimate is None:
        return "–"
    value, low, high = (100 * share for share in estimate)
    return f"{value:.1f} ({low:.1f}–{high:.1f})"
