"""`fednas evaluate DIR dataset.root=… out=DIR`: score a finished model on labelled images.

A model's "home" is the folder of the run or the site that it comes from, which can tell what it was
trained on. A `Shard` is some images of an `ImageSet`, which is a dataset.
"""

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
    """Run the command with the `arguments` after its name, and return the exit code."""
    options = _parse(arguments)
    from fednas.inference.evaluating import require_free_folder  # these need torch; --help does not
    from fednas.on_device import thread_count

    out = Path(composed(options.out)["out"]).expanduser()
    require_free_folder(out)
    model = fednas.load_model(
        options.folder, options.client, data=options.data, trust=options.trust
    )
    with thread_count(options.threads):
        evaluation = _evaluate(model, options)
        evaluation.write_data(out)
        evaluation.write_page(out, model)
    _print_measures(evaluation.measures)
    for caution in evaluation.cautions():
        console.print(printable(caution))
    console.print(f"report.html, evaluation.json and predictions.csv are in {out}")
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the command line. Its key=value settings become the lists `dataset` and `out`."""
    parser = model_parser("evaluate", "Score a model on labelled images, with 95% intervals.")
    about = "out, and dataset settings; without those, the model's own test images are scored"
    parser.add_argument("settings", nargs="*", metavar="key=value", help=about)
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="CPU threads to use")
    options = parser.parse_intermixed_args(arguments)
    by_group: dict[str, list[str]] = {"dataset": [], "out": []}
    for setting in options.settings:
        key, equals, _ = setting.lstrip("+").partition("=")
        group = "dataset" if key.startswith("dataset.") else key
        if not equals or group not in by_group:
            raise FedNASError(
                f"evaluate has no use for {setting!r:.100}. It takes dataset.root=PATH, other "
                "dataset settings, and out=DIR."
            )
        by_group[group].append(setting)
    options.dataset = by_group["dataset"]
    options.out = by_group["out"]
    if not options.out or options.out[-1] in ("out=", "out=null"):
        raise FedNASError("Name a folder for the evaluation, as out=runs/check.")
    if options.threads < 1:
        raise FedNASError("--threads counts from 1. Give 1 or more.")
    return options


def _evaluate(model: "Classifier", options: Namespace) -> "Evaluation":
    """Run the model on the dataset that the command's `options` name, or on its own test images."""
    from fednas.cli.model_home import Home, require_home
    from fednas.inference import new_images
    from fednas.inference.evaluating import OWN_TEST, Evaluation

    card = model.card
    source = Path(options.folder).expanduser()
    home = Home.find(source, options.data, options.trust)
    if options.dataset:
        images = new_images.read_dataset(card, options.dataset)
        description = " ".join(options.dataset)
    else:
        need = "Without dataset.root, evaluate needs a run's test images"
        purpose = "Without dataset.root, the run's test images are scored."
        site_images = require_home(home, source, need).read_site_images(card.client, purpose)
        images = site_images.images
        description = OWN_TEST
    try:
        seen = home.gather_seen_images(card.client) if home else None
    except FedNASError as error:  # the evaluation then says that nothing could be left out
        log.warning("%s", error)
        seen = None

    left_out: dict[str, int] = {}
    cautions = []
    if options.dataset:
        test, left_out = new_images.select_test_images(images, seen)
        cautions = [*images.warnings, *new_images.overlap_cautions(card, images, test, seen)]
    elif len(site_images.test):
        test = site_images.test
    else:
        raise FedNASError("This model's site has no test images. Give some, as dataset.root=PATH.")
    outputs = model.run(_batches_with_progress(model, images, test))
    cohorts = seen.cohorts() if seen else {}
    return Evaluation(card, images, test, outputs, description, cohorts, left_out, cautions)


def _batches_with_progress(
    model: "Classifier", images: "ImageSet", test: "Shard"
) -> Iterator["Tensor"]:
    """Yield the `test` images of `images` in batches for the model, while showing the progress."""
    done = 0
    with activity(lambda: f"Scored {done:,} of {len(test):,} images"):
        for batch in model.inputs.batches_of_rows(images.pixels.open(), test.rows):
            yield batch
            done += len(batch)


def _print_measures(measures: dict[str, Any]) -> None:
    """Print the main figures of evaluation.json, whose content is `measures`."""
    images = measures["images"]
    patients = measures["patients"]
    of_patients = f" of {patients:,} patients" if patients < images else ""
    console.print(f"\nOn {images:,} images{of_patients}, in percent, with 95% intervals:")
    for key, heading in OVERALL.items():
        console.print(f" {heading:19}{_format_estimate(measures[key])}")
    table = Table("Class", "Images", *BY_CLASS.values(), box=None)
    for name, of_class in list(measures["classes"].items())[:CLASSES_LISTED]:
        cells = ["not tested"]
        if of_class["images"]:
            cells = [_format_estimate(of_class[key]) for key in BY_CLASS]
        table.add_row(printable(name), f"{of_class['images']:,}", *cells)
    console.print(table)


def _format_estimate(estimate: Sequence[float] | None) -> str:
    """Format a share and the ends of its interval in percent, as "82.0 (68.6–91.4)"."""
    if estimate is None:
        return "–"
    value, low, high = (100 * share for share in estimate)
    return f"{value:.1f} ({low:.1f}–{high:.1f})"
