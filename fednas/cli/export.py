"""`fednas export DIR`: write a run's model as safetensors and ONNX."""

import unicodedata
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import fednas
from fednas.console import printable
from fednas.errors import FedNASError, choose_from
from fednas.store.identity import checksum

if TYPE_CHECKING:
    from fednas.cli.model_home import Home
    from fednas.inference.classifier import Classifier

LONGEST_NAME = 40  # characters of an id, in its folder's name


def model_parser(command: str, description: str) -> ArgumentParser:
    """`predict` and `evaluate` are told in the same way which model to take."""
    parser = ArgumentParser(f"fednas {command}", description=description)
    parser.add_argument("folder", metavar="DIR", help="a finished run's folder, or an exported one")
    parser.add_argument("--client", metavar="ID", help="that client's own model, as it was scored")
    parser.add_argument("--data", metavar="PATH", help="where the run's dataset.root has moved to")
    parser.add_argument("--trust", action="store_true", help="let DIR import code of your own")
    return parser


def main(arguments: Sequence[str]) -> int:
    options = _parsed(arguments)
    model = fednas.load_model(
        options.folder, options.client, data=options.data, trust=options.trust
    )
    from fednas.cli.model_home import Home, require_home  # these need torch, and --help does not
    from fednas.inference.classifier import without_detector

    source, accuracy = Path(options.folder).expanduser(), model.card.test_accuracy
    home = Home.of(source, options.data, options.trust)
    if home and home.is_private:  # which a site's card from an earlier release does not say
        model.card, accuracy = model.card.model_copy(update={"private": True}), None
    if options.positive is not None:
        _require_threshold_possible(model, options.positive)

    score = "" if accuracy is None else f", test accuracy {accuracy:.2%}"
    if options.int8:
        home = require_home(home, source, "--int8 needs training and test images")
        if model.card.int8:
            raise FedNASError(f"{source} has int8 weights already. Remove --int8.")
        model, score = _quantised(model, home)
    if options.positive is not None:
        home = require_home(home, source, "--positive needs validation images")
        model = _with_threshold(model, home, options)

    card = model.card
    default = _default_out(source, card.client)
    folder = model.export(options.out or (f"{default}-int8" if card.int8 else default))
    cost = f", {card.megabytes:.3g} MB, {card.latency_ms:.3g} ms" if card.latency_ms else ""
    print(f"Exported {card.owner} ({printable(card.network_text)}{score}{cost}) to {folder}")
    if card.operating_point:
        print(f"It predicts {card.operating_point}. Give that folder to predict and evaluate.")
    if card.network.pretrained and not model.tells_unfamiliar:
        print(without_detector(card))
    return 0


def _parsed(arguments: Sequence[str]) -> Namespace:
    parser = model_parser("export", "Write a model as safetensors and ONNX.")
    parser.add_argument("--out", metavar="DIR", help="by default DIR/export, or client-ID in that")
    parser.add_argument("--int8", action="store_true", help="int8 weights; needs the run's data")
    parser.add_argument("--positive", metavar="CLASS", help="store a threshold for that class")
    targets = parser.add_mutually_exclusive_group()
    for measure in ("sensitivity", "specificity"):
        targets.add_argument(f"--{measure}", metavar="X", type=float, help="that it aims at")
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


def _quantised(model: "Classifier", home: "Home") -> tuple["Classifier", str]:
    """Give the int8 model, and both models' test accuracy in words."""
    from fednas.inference.int8 import accuracy_on_test, as_int8  # brings in ONNX Runtime

    own = home.own_images(model.card.client, "--int8 is calibrated and tested on the run's data.")
    small = as_int8(model, own)
    after = small.card.test_accuracy or accuracy_on_test(small, own)
    before = accuracy_on_test(model, own)
    return small, f", test accuracy {after:.2%} in int8 and {before:.2%} in float"


def _require_threshold_possible(model: "Classifier", positive: str) -> None:
    if positive not in model.classes:
        raise FedNASError(
            f"The model has no class {positive!r}. Choose from {choose_from(model.classes)}."
        )
    if model.card.private:
        raise FedNASError(
            "A threshold comes from single validation images, which this private run's ε does not "
            "cover. Export without --positive."
        )


def _with_threshold(model: "Classifier", home: "Home", options: Namespace) -> "Classifier":
    from fednas.evaluation.operating_point import OperatingPoint

    own = home.own_images(
        model.card.client, "A threshold is chosen on the run's validation images."
    )
    label, pixels = model.classes.index(options.positive), own.images.pixels.open()
    scores = model.outputs(model.inputs.batches_of_rows(pixels, own.val.rows)).probabilities
    validation = scores[:, label], own.val.labels == label, own.patients(own.val)
    return model.at(
        OperatingPoint.chosen(options.positive, options.measure, options.target, *validation)
    )


def _default_out(run: Path, client: str | None) -> Path:
    if client is None:
        return run / "export"
    # An id may hold a slash. It may also differ from another only in case or in its Unicode form,
    # which some systems ignore.
    name = "".join(map(_in_a_name, unicodedata.normalize("NFC", client.lower())))[:LONGEST_NAME]
    suffix = "" if name == client and name.isascii() else f"-{checksum(ascii(client))}"
    return run / "export" / f"client-{name}{suffix}"


def _in_a_name(character: str) -> str:
    """Keep the letters, marks and numbers of any script."""
    return character if character == "-" or unicodedata.category(character)[0] in "LMN" else "_"
