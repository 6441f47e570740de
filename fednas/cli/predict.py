"""`fednas predict DIR IMAGE…`: a line for each image, with its class and that class's chance."""

import glob
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fednas
from fednas.cli.export import model_parser
from fednas.console import errors, printable
from fednas.errors import FedNASError

if TYPE_CHECKING:
    from fednas.inference.classifier import Classifier

IMAGES_AT_ONCE = 64


def main(arguments: Sequence[str]) -> int:
    parser = model_parser("predict", "Classify images. Prints file, class and probability.")
    parser.add_argument("images", metavar="IMAGE", nargs="+", help="a file, folder or pattern")
    parser.add_argument("--top", metavar="K", type=int, default=1, help="print the K likeliest")
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="CPU threads to use")
    given = parser.parse_intermixed_args(arguments)
    if min(given.top, given.threads) < 1:
        raise FedNASError("--top and --threads count from 1. Give 1 or more.")
    paths = [path for each in given.images for path in _files(each)]
    with redirect_stdout(sys.stderr):  # the output is for predictions alone
        model = fednas.load_model(given.folder, given.client, data=given.data, trust=given.trust)
    from fednas.on_device import thread_count

    try:
        with thread_count(given.threads):  # on a busy machine, more than are free is far slower
            return 0 if _print_predictions(model, paths, given.top) == len(paths) else 1
    except BrokenPipeError:  # as after `| head`; Python would trip on the pipe again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def _print_predictions(model: "Classifier", paths: list[Path], top: int) -> int:
    """Gives the number of images that could be read."""
    printed = 0
    for start in range(0, len(paths), IMAGES_AT_ONCE):
        for path, chances in _classified(model, paths[start : start + IMAGES_AT_ONCE]):
            cells = [str(path)]
            for label in (-chances).argsort(kind="stable")[:top]:
                cells += [model.classes[label], f"{chances[label]:.4f}"]
            print(*map(printable, cells), sep="\t", flush=True)
            printed += 1
    return printed


def _classified(model: "Classifier", paths: list[Path]) -> Iterator[tuple[Path, Any]]:
    """An unreadable image is reported, and costs the others nothing."""
    try:
        yield from zip(paths, model.probabilities(paths), strict=True)
    except FedNASError as error:
        if len(paths) == 1:
            errors.print(f"Error: {error}")
        else:
            for path in paths:
                yield from _classified(model, [path])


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
