"""`fednas join KIT dataset.root=… out=DIR`: take part in a study from one site."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from fednas.config import composed
from fednas.errors import FedNASError

OURS = ("dataset", "pretrained", "device", "threads", "out")


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser("fednas join", description="Take part in a study from this site.")
    parser.add_argument("kit", metavar="KIT", help="the folder that the coordinator gave you")
    parser.add_argument("settings", nargs="*", metavar="key=value", help=", ".join(OURS))
    parser.add_argument(
        "--trust", action="store_true", help="let the study import code that is not part of FedNAS"
    )
    parser.add_argument(
        "--min-images", type=int, default=5, metavar="N", help="that any sum must cover (5)"
    )
    parser.add_argument(
        "--wait", type=float, default=60, metavar="SECONDS", help="for the first connection (60)"
    )
    options = parser.parse_intermixed_args(arguments)
    given = {each.partition("=")[0].lstrip("+"): each for each in options.settings}
    for key in given:
        if key.partition(".")[0] not in OURS or key.startswith("dataset.augment"):
            raise FedNASError(f"The coordinator decides {key}. A site gives {', '.join(OURS)}.")
    if "out" not in given:
        raise FedNASError("Name a folder for this site's model and records, as out=runs/study.")
    out = Path(composed([given["out"]])["out"]).expanduser()

    from fednas.study.joining import join
    from fednas.study.wire import Rules

    rules = Rules(settings=options.settings, trust=options.trust, fewest=options.min_images)
    join(Path(options.kit).expanduser(), out, rules, options.wait)
    return 0
