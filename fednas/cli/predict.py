"""`fednas predict DIR IMAGE…`: print a line for each image, with its class and that probability.

An image that is unlike the model's training images is "unfamiliar", and gets no class.
"""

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
    """Run the command with the `arguments` after its name. Returns 1 if an image was unreadable."""
    parser = model_parser("predict", "Classify images. Prints file, class and probability.")
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="a file, folder or pattern")
    parser.add_argument("--top", metavar="K", type=int, default=1, help="print the K likeliest")
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="CPU threads to use")
    parser.add_argument("--always", action="store_true", help="classify unfamiliar images too")
    options = parser.parse_intermixed_args(arguments)
    if min(options.top, options.threads) < 1:
        raise FedNASError("--top and --threads count from 1. Give 1 or more.")
    paths = [path for pattern in options.images for path in _find_images(pattern)]
    with redirect_stdout(sys.stderr):  # the output is for predictions alone
        model = fednas.load_model(
            options.folder, options.client, data=options.data, trust=options.trust
        )
    from fednas.inference.classifier import explain_missing_detector
    from fednas.on_device import thread_count

    if model.card.network.pretrained and not (model.tells_unfamiliar or options.always):
        log.warning("%s", explain_missing_detector(model.card))
    try:
        with thread_count(options.threads):  # on a busy machine, more than are free is far slower
            printed = _print_predictions(model, paths, options.top, options.always)
    except BrokenPipeError:  # as after `| head`; Python would trip on the pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0 if printed == len(paths) else 1


def _print_predictions(model: "Classifier", paths: list[Path], top: int, always: bool) -> int:
    """Print a tab-separated line for each image file, and return how many could be read.

    Args:
        top: The number of classes to print for each image.
        always: Whether an unfamiliar image gets its classes too.
    """
    printed = 0
    for start in range(0, len(paths), IMAGES_AT_ONCE):
        for cells in _predict_lines(model, paths[start : start + IMAGES_AT_ONCE], top, always):
            print(*map(printable, cells), sep="\t", flush=True)
            printed += 1
    return printed


def _predict_lines(
    model: "Classifier", paths: list[Path], top: int, always: bool
) -> Iterator[list[str]]:
    """Yield the cells of each image's line: its path, and then classes with their probabilities.

    An unreadable image is reported, and the others still get their lines.

    Args:
        top: The number of classes for each image.
        always: Whether an unfamiliar image gets its classes too.
    """
    from fednas.inference.classifier import UNFAMILIAR

    try:
        outputs = model.run(model.inputs.batches(paths))
    except FedNASError as error:
        if len(paths) == 1:
            errors.print(f"Error: {error}")
        else:
            for path in paths:
                yield from _predict_lines(model, [path], top, always)
        return
    predicted = model.decide(outputs.probabilities)
    flags = None if always else outputs.unfamiliar
    for image, (path, probabilities) in enumerate(zip(paths, outputs.probabilities, strict=True)):
        # Under a threshold, the predicted class need not be the likeliest. It still comes first.
        ranking = dict.fromkeys([predicted[image], *(-probabilities).argsort(kind="stable")])
        cells = [str(path)]
        for label in list(ranking)[:top]:
            if flags is not None and flags[image]:
                cells += [UNFAMILIAR, "nan"]
            else:
                cells += [model.classes[label], f"{probabilities[label]:.4f}"]
        yield cells


def _find_images(pattern: str) -> list[Path]:
    """List the files that a command-line argument names: one file, a folder, or a glob pattern."""
    from fednas.data.files.decode import is_image

    path = Path(os.path.expanduser(pattern))
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        names = glob.glob("**", root_dir=path, recursive=True)  # which ignores hidden files
        matches = [path / name for name in names if is_image(path / name)]
    else:  # Windows' shells leave patterns to the program
        matches = [Path(name) for name in glob.glob(str(path), recursive=True)]
    files = sorted(filter(os.path.isfile, matches))
    if not files:
        raise FedNASError(f"There is no image at {pattern}. Check the path.")
    return files
