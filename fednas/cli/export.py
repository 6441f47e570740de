"""`fednas export DIR`: write a run's model as safetensors and ONNX.

A model's "home" is the folder of the run or the site that it comes from, where its images can be
read again. A client is one site, such as a hospital.
"""

import unicodedata
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import fednas
from fednas.console import printable
from fednas.errors import FedNASError, choose_from
from fednas.store.identity import checksum
from fednas.store.stored import EXPORT

if TYPE_CHECKING:
    from fednas.cli.model_home import Home
    from fednas.inference.classifier import Classifier

LONGEST_NAME = 40  # characters of an id, in its folder's name


def model_parser(command: str, description: str) -> ArgumentParser:
    """Make the parser of that subcommand, with the arguments that say which model to load."""
    parser = ArgumentParser(f"fednas {command}", description=description)
    parser.add_argument("folder", metavar="DIR", help="a finished run's folder, or an exported one")
    parser.add_argument("--client", metavar="ID", help="that client's own model, as it was scored")
    parser.add_argument("--data", metavar="PATH", help="where the run's dataset.root has moved to")
    parser.add_argument("--trust", action="store_true", help="let DIR import code of your own")
    return parser


def main(arguments: Sequence[str]) -> int:
    """Run the command with the `arguments` after its name, and return the exit code."""
    options = _parse(arguments)
    model = fednas.load_model(
        options.folder, options.client, data=options.data, trust=options.trust
    )
    from fednas.cli.model_home import Home, require_home  # it needs torch, and --help does not

    source = Path(options.folder).expanduser()
    home = Home.find(source, options.data, options.trust)
    if home and home.is_private:  # which a site's card from an earlier release does not say
        model.card = model.card.model_copy(update={"private": True, "test_accuracy": None})
        model.detector = None
    if options.positive is not None:
        _require_threshold_possible(model, options.positive)

    accuracy = model.card.test_accuracy
    score = "" if accuracy is None else f", test accuracy {accuracy:.2%}"
    if options.int8:
        home = require_home(home, source, "--int8 needs training and test images")
        if model.card.int8:
            raise FedNASError(f"{source} has int8 weights already. Remove --int8.")
        model, score = _quantise(model, home)
    if options.positive is not None:
        home = require_home(home, source, "--positive needs validation images")
        model = _add_threshold(model, home, options)

    default_folder = _default_folder(source, model.card.client)
    suffix = "-int8" if model.card.int8 else ""
    folder = model.export(options.out or f"{default_folder}{suffix}")
    _print_result(model, folder, score)
    return 0


def _parse(arguments: Sequence[str]) -> Namespace:
    """Parse the command line. --sensitivity or --specificity becomes `measure` and `target`."""
    parser = model_parser("export", "Write a model as safetensors and ONNX.")
    parser.add_argument("--out", metavar="DIR", help="by default DIR/export, or client-ID in that")
    parser.add_argument("--int8", action="store_true", help="int8 weights; needs the run's data")
    parser.add_argument("--positive", metavar="CLASS", help="store a threshold for that class")
    targets = parser.add_mutually_exclusive_group()
    for measure in ("sensitivity", "specificity"):
        about = f"the {measure} that the threshold aims at, such as 0.95"
        targets.add_argument(f"--{measure}", metavar="X", type=float, help=about)
    options = parser.parse_args(arguments)
    options.measure = "specificity" if options.sensitivity is None else "sensitivity"
    options.target = getattr(options, options.measure)
    if (options.positive is None) != (options.target is None):
        raise FedNASError(
            "A threshold needs --positive CLASS, with --sensitivity or --specificity."
        )
    if options.target is not None and not 0 < options.target < 1:
        raise FedNASError(f"--{options.measure} is a share above 0 and below 1, such as 0.95.")
    return options


def _quantise(model: "Classifier", home: "Home") -> tuple["Classifier", str]:
    """Return the model with int8 weights, and its test accuracy before and after, in words."""
    from fednas.inference.int8 import measure_accuracy, quantise_model  # brings in ONNX Runtime

    purpose = "--int8 is calibrated and tested on the run's data."
    site_images = home.read_site_images(model.card.client, purpose)
    int8_model = quantise_model(model, site_images)
    after = int8_model.card.test_accuracy or measure_accuracy(int8_model, site_images)
    before = measure_accuracy(model, site_images)
    return int8_model, f", test accuracy {after:.2%} in int8 and {before:.2%} in float"


def _require_threshold_possible(model: "Classifier", positive: str) -> None:
    """Refuse a threshold for the class `positive` if the model lacks that class, or is private."""
    if positive not in model.classes:
        raise FedNASError(
            f"The model has no class {positive!r}. Choose from {choose_from(model.classes)}."
        )
    if model.card.private:
        raise FedNASError(
            "A threshold comes from single validation images, which this private run's ε does not "
            "cover. Export without --positive."
        )


def _add_threshold(model: "Classifier", home: "Home", options: Namespace) -> "Classifier":
    """Return the model with the threshold that `options` ask for, chosen on validation images."""
    from fednas.evaluation.operating_point import OperatingPoint

    purpose = "A threshold is chosen on the run's validation images."
    site_images = home.read_site_images(model.card.client, purpose)
    val = site_images.val
    label = model.classes.index(options.positive)
    outputs = model.run(model.inputs.batches_of_rows(site_images.images.pixels.open(), val.rows))
    point = OperatingPoint.choose(
        options.positive,
        options.measure,
        options.target,
        scores=outputs.probabilities[:, label],
        has_class=val.labels == label,
        patients=site_images.patients(val),
    )
    return model.with_threshold(point)


def _print_result(model: "Classifier", folder: Path, score: str) -> None:
    """Say what was exported to `folder`. `score` is its test accuracy in words, or is empty."""
    from fednas.inference.classifier import explain_missing_detector

    card = model.card
    cost = f", {card.megabytes:.3g} MB, {card.latency_ms:.3g} ms" if card.latency_ms else ""
    print(f"Exported {card.owner} ({printable(card.network_text)}{score}{cost}) to {folder}")
    if card.operating_point:
        print(
            f"It predicts {card.operating_point}. Give that folder to `fednas predict`, and to "
            "`fednas evaluate` for its test figures at this threshold."
        )
    if card.untested_note:
        print(printable(card.untested_note))
    if card.network.pretrained and not model.tells_unfamiliar:
        print(explain_missing_detector(card))


def _default_folder(run: Path, client_id: str | None) -> Path:
    """Return the folder below `run` for a client's export, or for the global model's."""
    if client_id is None:
        return run / EXPORT
    # An id may hold a slash. It may also differ from another only in case or in its Unicode form,
    # which some systems ignore.
    characters = unicodedata.normalize("NFC", client_id.lower())
    name = "".join(map(_replace_unsafe, characters))[:LONGEST_NAME]
    suffix = "" if name == client_id and name.isascii() else f"-{checksum(ascii(client_id))}"
    return run / EXPORT / f"client-{name}{suffix}"


def _replace_unsafe(character: str) -> str:
    """Return "_" for a character of a folder's name, unless it is a letter, mark, digit or "-"."""
    return character if character == "-" or unicodedata.category(character)[0] in "LMN" else "_"
