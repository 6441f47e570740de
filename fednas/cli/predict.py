"""`fednas predict DIR IMAGE…`: a line for each image, with its class and that class's chance."""

import glob
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import fednas
from fednas.cli.export import model_parser
from fednas.console import errors, printable
from fednas.errors import FedNASError

if TYPE_CHECKING:
    from fednas.inference.classifier import Classifier

IMAGES_AT_ONCE = 64

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> int:
    parser = model_parser("predict", "Classify images. Prints file, class and probability.")
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="a file, folder or pattern")
    parser.add_argument("--top", metavar="K", type=int, default=1, help="print the K likeliest")
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="CPU threads to use")
    parser.add_argument("--always", action="store_true", help="classify unfamiliar images too")
    given = parser.parse_intermixed_args(arguments)
    if min(given.top, given.threads) < 1:
        raise FedNASError("--top and --threads count from 1. Give 1 or more.")
    paths = [path for each in given.images for path in _files(each)]
    with redirect_stdout(sys.stderr):  # the output is for predictions alone
        model = fednas.load_model(given.folder, given.client, data=given.data, trust=given.trust)
    from fednas.inference.classifier import without_detector
    from fednas.on_device import thread_count

    if model.card.network.pretrained and not (model.tells_unfamiliar or given.always):
        log.warning("%s", without_detector(model.card))
    try:
        with thread_count(given.threads):  # on a busy machine, more than are free is far slower
            return (
                0 if _print_predictions(model, paths, given.top, given.always) == len(paths) else 1
            )
    except BrokenPipeError:  # as after `| head`; Python would trip on the pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _print_predictions(model: "Classifier", paths: list[Path], top: int, always: bool) -> int:
    """Gives the number of images that could be read."""
    printed = 0
    for start in range(0, len(paths), IMAGES_AT_ONCE):
        for cells in _lines(model, paths[start : start + IMAGES_AT_ONCE], top, always):
            print(*map(printable, cells), sep="\t", flush=True)
            printed += 1
    return printed


def _lines(model: "Classifier", paths: list[Path], top: int, always: bool) -> Iterator[list[str]]:
    """An unreadable image is reported, and costs the others nothing."""
    from fednas.inference.classifier import UNFAMILIAR

    try:
        outputs = model.outputs(model.inputs.batches(paths))
    except FedNASError as error:
        if len(paths) == 1:
            errors.print(f"Error: {error}")
        else:
            for path in paths:
                yield from _lines(model, [path], top, always)
        return
    unfamiliar, decided = outputs.unfamiliar, model.decided(outputs.probabilities)
    for row, (path, chances) in enumerate(zip(paths, outputs.probabilities, strict=True)):
        # Under an operating point, the predicted class need not be the likeliest.
        labels = list(dict.fromkeys([decided[row], *(-chances).argsort(kind="stable")]))[:top]
        pairs = [(model.classes[label], f"{chances[label]:.4f}") for label in labels]
        if unfamiliar is not None and unfamiliar[row] and not always:
            pairs = [(UNFAMILIAR, "nan")] * len(pairs)
        yield [str(path), *(cell for pair in pairs for cell in pair)]


def _files(given: str) -> list[Path]:
    from fednas.data.files.decode import is_image

    path = Path(os.path.expanduser(given))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        shown = glob.glob("**", root_dir=path, recursive=True)  # which passes over hidden files
        found = [path / name for name in shown if is_image(path / name)]
    else:  # Windows' shells leave patterns to the program
        found = [Path(name) for name in glob.glob(str(path), recursive=True)]
    if files := sorted(filter(os.path.isfile, found)):
        return files
    raise FedNASError(f"There is no image at {given}. Check the path.")
